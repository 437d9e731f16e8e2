"""Joins the records of two streams that have the same key and timestamps within an interval of each other."""

from collections.abc import Iterable, Iterator
from itertools import count, repeat
from typing import Any

from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext
from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.ownership.copies import clone_record
from tidegate.runtime.process import sorted_list
from tidegate.runtime.process.atomic_calls import make_atomic
from tidegate.runtime.process.binding import StateBinder
from tidegate.runtime.process.collector import validate_udf_results
from tidegate.runtime.process.functions import OutputContext
from tidegate.runtime.process.keyed_operator import KeyedTimerOperator, KeyState
from tidegate.runtime.process.states import StateScope
from tidegate.runtime.process.timers import EVENT, TimerEntry
from tidegate.runtime.values.keys import is_null_key

type PairOrder = tuple[int, int, int]  # The later of the two watermarks, and the left and right sequence numbers.
# The index of the record that completes it, the key, and the left and then the right timestamp and record. Last is its
# order, if the earlier record affects that.
type Pair = tuple[int, Any, int, Any, int, Any, PairOrder | None]


class JoinContext(OutputContext):
    """The context passed to the join function for the current pair."""

    left_timestamp: int
    right_timestamp: int

    @property
    def timestamp(self) -> int:
        """The later of the two timestamps, which is assigned to the results."""
        return self._output_timestamp


class IntervalJoinOperator(KeyedTimerOperator):
    """A key's state holds a sorted list of each input's records, and a timer that evicts those that cannot match."""

    has_timer_output = False

    def __init__(self, context: OperatorContext, lower: int, upper: int, function: Any) -> None:
        """A pair matches if `lower <= right timestamp - left timestamp <= upper`."""
        super().__init__(context, has_event_time=True)
        self.match_ranges = ((lower, upper), (-upper, -lower))  # By input index: the timestamp offsets that match.
        self._timer_granularity = max(1, upper - lower)
        self._function = function
        self._binder = StateBinder(context)
        self._scope = StateScope()
        self._ctx = JoinContext(self, self._scope)

    def open(self) -> None:
        self._function = self._binder.bind_function(self._function, {})
        if self.context.subtask_context.dead_letter_errors:
            self._function = make_atomic(self._function, self.context, self._ctx._undo_log)

    def close(self, finished: bool) -> None:
        self._binder.close()

    def list_timers(self, key_state: KeyState) -> list[tuple[int, int, None]]:
        return [(EVENT, key_state["due"], None)]

    def process_elements(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Batch]:
        yield from self.call_function(self._match_records(batch_slice, keys))
        yield from self.advance_watermark(0, len(batch_slice) - 1)

    def _match_records(self, batch_slice: Batch, keys: list[Any]) -> Iterator[Pair]:
        collector, input_index = self.collector, batch_slice.input_index
        lower, upper = self.match_ranges[input_index]
        # As in Flink, a record at exactly the watermark is still joined.
        for index, key, record, time, closed_through, number in zip(
            count(),
            keys,
            batch_slice.to_rows(),
            collector.timestamps,
            collector.list_closed_through(lateness=1),
            repeat(0) if batch_slice.sequence_numbers is None else batch_slice.sequence_numbers.tolist(),
        ):
            if time <= closed_through:
                collector.late_indices.append(index)
                continue
            if is_null_key(key):
                continue
            others = self.store_record(input_index, key, record, time, closed_through + 1, number)[1 - input_index]
            for other in others and sorted_list.find_in_range(others, time + lower, time + upper):
                order = None
                if len(other) > 2:  # The pair's order must not depend on which record arrived first.
                    watermark = max(closed_through + 1, other[2])
                    order = (watermark, other[3], number) if input_index else (watermark, number, other[3])
                # A record occurs in many pairs, and the function may modify it.
                if input_index:
                    yield index, key, other[0], clone_record(other[1]), time, clone_record(record), order
                else:
                    yield index, key, time, clone_record(record), other[0], clone_record(other[1]), order

    def store_record(
        self, input_index: int, key: Any, record: Any, time: int, watermark: int, sequence_number: int
    ) -> KeyState:
        # A watermark more than 1 ms before the timestamp has no effect on later steps, so it need not be stored.
        is_ordered = sequence_number or watermark >= time - 1
        entry = (time, record, watermark, sequence_number) if is_ordered else (time, record)
        if (key_state := self.state.state_by_key.get(key)) is None:
            key_state = self.state.state_by_key[key] = {0: [], 1: []}
            self._set_timer(key, key_state, time + self.match_ranges[input_index][1] + 1)
        sorted_list.insert_item(key_state[input_index], entry)
        return key_state

    def call_function(self, pairs: Iterable[Pair]) -> Iterator[Batch]:
        collector, scope, ctx, function = self.collector, self._scope, self._ctx, self._function
        for index, key, left_time, left, right_time, right, order in pairs:
            collector.current_element_index, scope.key = index, key
            ctx.left_timestamp, ctx.right_timestamp = left_time, right_time
            ctx._output_timestamp = time = max(left_time, right_time)
            try:
                for result in validate_udf_results(function(left, right, ctx)):
                    is_full = collector.collect_record(clone_record(result), time)
                    if order:
                        self.set_result_order(order)
                    if is_full:
                        yield from collector.drain_batches()
            except Exception as error:
                self.context.handle_record_error(error, (left, right))

    def set_result_order(self, order: PairOrder, result_index: int | None = None) -> None:
        self.collector.set_result_order(order[0], _combine_sequence_numbers(order[1], order[2]), result_index)

    def on_timers(self, time_domain: int, time: int, entries: list[TimerEntry]) -> Iterator[Batch]:
        for key, _ in entries:
            key_state, expiry_times = self.state.state_by_key[key], []
            for input_index, (_, upper) in enumerate(self.match_ranges):
                sorted_list.remove_through(
                    key_state[input_index], MAX_TIME if self.input_ended else self.watermark - upper - 1
                )
                expiry_times += [run[0][0] + upper + 1 for run in key_state[input_index][:1]]
            if expiry_times:
                self._set_timer(key, key_state, min(expiry_times))
            else:
                key_state.clear()
        return iter(())

    def _set_timer(self, key: Any, key_state: KeyState, time: int) -> None:
        # Delayed eviction changes no result. Rounding up makes timers fire together, and each evicts many records.
        key_state["due"] = min(time + -time % self._timer_granularity, MAX_TIME)
        self.timers[EVENT].add_timer(key_state["due"], (key, None))


def _combine_sequence_numbers(left: int, right: int) -> int:
    return (left * 1_000_003 + right) % MAX_TIME if left and right else left or right
