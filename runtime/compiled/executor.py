"""The base of executors. An executor processes batches for an interpreted operator, with compiled kernels."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tidegate.compiler import shapes
from tidegate.compiler.columns import PackedValues, pack_series, pack_struct, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.captures import Captures
from tidegate.compiler.frontend.kernel_tracer import Signature, TracedKernel, trace_kernel
from tidegate.compiler.kernel import Kernel
from tidegate.compiler.shapes import Shape
from tidegate.runtime.batch import ROWS_PER_SLICE, Batch
from tidegate.runtime.compiled.overrides import OVERRIDES
from tidegate.runtime.rows import get_row_type
from tidegate.state.segments import Segment

_MAX_COMPILATION_COUNT = 24
_MIN_STATELESS_BATCH_SIZE = 64
_MAX_PACKED_FIELD_COUNT = 10  # Packing a wider object takes longer than a stateful step in CPython.
_CAPTURED_ITEMS_PER_RECORD = 8  # Revalidating this many costs about as much as one record in CPython.


class Progress(NamedTuple):
    """The prefix of a batch that an executor has processed."""

    record_count: int
    update_count: int
    is_abandoned: bool = False  # CPython must process the next record or timer.

    @staticmethod
    def through_record(batch: Batch, record_count: int) -> Progress:
        """The records before `record_count` are processed, with the watermark updates among and after them."""
        update_count = int(np.searchsorted(batch.watermark_updates.positions, record_count, "right"))
        return Progress(record_count, update_count, record_count < len(batch))


type Execution = Generator[Batch, None, Progress]


class KernelCache:
    """The current kernel of one function. Its shapes only widen, so the number of compilations is small."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.kernel: Kernel | None = None
        self._function = function
        self._compilation_count = 0
        self._traced: TracedKernel | None = None  # Until it is compiled.
        self._failure: tuple[Mapping[str, Shape], Mapping[str, Shape], Captures, str] | None = None

    def trace_function(self, inputs: Mapping[str, Shape], state: Mapping[str, Shape]) -> TracedKernel:
        """A failure can take long, so it is repeated only for other shapes or captured values."""
        if self._failure and self._failure[:2] == (inputs, state) and self._failure[2].is_current():
            raise UnsupportedCodeError(self._failure[3])
        traced, captures = self._traced, Captures()
        if (
            traced
            and (traced.signature.inputs, traced.signature.state) == (inputs, state)
            and traced.captures.is_current()
        ):
            return traced
        try:
            with _report_compiler_errors():
                self._traced = trace_kernel(self._function, inputs, state, OVERRIDES, captures)
                return self._traced
        except UnsupportedCodeError as error:
            self._failure = inputs, state, captures, str(error)
            raise

    def get_kernel(self, inputs: Mapping[str, PackedValues], state: Mapping[str, Shape] | None = None) -> Kernel:
        """Return a kernel for `inputs` and the current captured values. Its state shapes include those of `state`."""
        known = self.kernel.signature if self.kernel else Signature({}, {}, {})
        input_shapes = _unify_variables(known.inputs, {name: values.shape for name, values in inputs.items()})
        state_shapes = _unify_variables(known.state, state or {})
        is_compatible = (input_shapes, state_shapes) == (known.inputs, known.state)
        if self.kernel is None or not is_compatible or not self.kernel.captures.is_current():
            if self._compilation_count == _MAX_COMPILATION_COUNT:
                raise UnsupportedCodeError("its input types, or the outer variables that it reads, keep changing")
            self._compilation_count += 1
            with _report_compiler_errors():
                self.kernel, self._traced = Kernel(self.trace_function(input_shapes, state_shapes)), None
        return self.kernel

    def is_profitable(self, record_count: int) -> bool:
        """Return whether a kernel saves more time than it takes to revalidate its captured values."""
        return not self.kernel or self.kernel.captures.item_count <= _CAPTURED_ITEMS_PER_RECORD * record_count + 4096


@contextmanager
def _report_compiler_errors() -> Iterator[None]:
    """CPython can run any function, so neither a compiler fault nor a host that forbids JIT code may fail a job."""
    try:
        yield
    except UnsupportedCodeError:
        raise
    except Exception as error:
        raise UnsupportedCodeError(f"the compiler failed with {error!r}") from error


def _unify_variables(known: Mapping[str, Shape], new: Mapping[str, Shape]) -> dict[str, Shape]:
    return {name: shapes.unify_shapes([known.get(name, shapes.EMPTY_UNION), shape]) for name, shape in new.items()}


class Executor:
    """While `has_state`, the executor owns the operator's keyed state and timers, and the operator must not run."""

    max_rows = ROWS_PER_SLICE
    kernels: KernelCache
    partial_failure = ""  # Why one of the step's functions runs in CPython, although its records do not.

    @property
    def has_state(self) -> bool:
        return False

    def infer_outputs(self, record: Shape, key: Shape) -> Mapping[str, Shape]:
        """Return the shape of each output without compiling, or raise UnsupportedCodeError."""
        raise NotImplementedError

    def is_profitable(self, batch: Batch) -> bool:
        is_large = self.has_state or len(batch) >= _MIN_STATELESS_BATCH_SIZE
        return is_large and (not len(batch) or self.kernels.is_profitable(len(batch)))

    def prepare_batch(self, batch: Batch) -> Execution:
        """Return a generator that processes a prefix of `batch`. Only this call can raise UnsupportedCodeError."""
        raise NotImplementedError

    def get_next_event_time(self) -> int | None:
        return None

    def snapshot_state(self) -> list[Segment]:
        raise NotImplementedError

    def release_state(self) -> int:
        """Return all state and timers to the operator. Return the number of keys or panes."""
        return 0


def pack_records(records: Any) -> PackedValues:
    if isinstance(records, pl.DataFrame):
        row_type = get_row_type(tuple(records.columns))
        fields = list(map(pack_series, records.get_columns()))
        return pack_struct(row_type, row_type.__struct_fields__, fields, len(records))
    if not isinstance(records, list):
        return records  # type: ignore[no-any-return]
    if len(pack_values(records[:1]).columns) > _MAX_PACKED_FIELD_COUNT:
        raise UnsupportedCodeError(f"its input is Python objects with more than {_MAX_PACKED_FIELD_COUNT} fields")
    return pack_values(records, set())


def pack_keys(batch: Batch) -> PackedValues:
    if not isinstance(batch.keys, pl.DataFrame):
        return pack_values(batch.keys or [])
    fields = list(map(pack_series, batch.keys.get_columns()))
    return fields[0] if len(fields) == 1 else pack_struct(tuple, range(len(fields)), fields, len(batch))
