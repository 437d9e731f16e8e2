"""Makes a user's call atomic when dead letters are enabled: if it raises, it leaves no state, timer or output."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tidegate.runtime.batch import MAX_OUTPUT_ROWS
from tidegate.runtime.batch_sizing import BatchSizer
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.errors import PartialOutputError
from tidegate.runtime.ownership.copies import iter_copies
from tidegate.runtime.ownership.undo_log import UndoLog
from tidegate.runtime.process.collector import validate_udf_results


def make_atomic(
    function: Callable[..., Any],
    context: OperatorContext,
    undo_log: UndoLog,
    protect_state: Callable[[], None] = lambda: None,
) -> Callable[..., Iterable[Any]]:
    """Wrap `function`, which returns or yields records. `protect_state` passes its state to `undo_log`."""
    sizer = BatchSizer(context.subtask_context.memory_manager, MAX_OUTPUT_ROWS)

    def call_atomically(*arguments: Any) -> Iterable[Any]:
        undo_log.begin_call()
        try:
            protect_state()
            produced = validate_udf_results(function(*arguments))
            results = produced if type(produced) is list else sizer.take_batch(produced := iter_copies(produced))
        except Exception:
            undo_log.roll_back()
            raise
        undo_log.commit()
        is_complete = results is produced or len(results) < sizer.row_limit
        return results if is_complete else _iter_unbuffered(results, produced)

    return call_atomically


def _iter_unbuffered(first_results: list[Any], remaining_results: Iterable[Any]) -> Iterator[Any]:
    """One call may produce more results than fit in memory, so these leave the step before it ends."""
    yield from first_results
    try:
        yield from remaining_results
    except Exception as error:
        raise PartialOutputError(error) from None
