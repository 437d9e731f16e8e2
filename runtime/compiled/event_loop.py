"""Native functions that interleave a batch's records with event-time timers, and call a kernel for each.

A timer is a row of a table, with the key's slot, the time and a sequence number, which is 0 after deletion. The first
rows are sorted, and are their own queue. Timers that were registered later are in a heap of (time, sequence number,
timer slot) entries. An entry is stale if its row has another sequence number.
"""

from tidegate.compiler.backend.library import PREFETCH_DISTANCE, ROW_CAPACITY, ROW_COUNT, find_slot, get_row
from tidegate.compiler.backend.primitives import allocate_words, call_address, load_word, prefetch, store_word

# The words of the control block.
RECORD_INDEX, UPDATE_INDEX, HEAP_SIZE, LAST_SEQUENCE_NUMBER, CALL_COUNT, TIMER_BUDGET = range(6)
RECORD_COUNT, UPDATE_COUNT, UPDATE_POSITIONS, UPDATE_VALUES, HEAP, HEAP_CAPACITY, TIMER_TABLE, STATE_TABLE = range(
    6, 14
)
KERNEL, CONTEXT, SLOTS, ELEMENTS, TIMESTAMPS, WATERMARKS = range(14, 20)
CHANGE_COUNT_ADDRESS, CHANGES, CHANGE_CAPACITY = range(20, 23)
NEXT_SORTED_SLOT, SORTED_COUNT, LAST_SORTED_SEQUENCE_NUMBER, CONTROL_SIZE = range(23, 27)

TIMER_KEY_SLOT, TIMER_TIME, TIMER_SEQUENCE_NUMBER = 1, 2, 3  # The words of a timer's row.
MAX_TIMER_CHANGES = 64  # For each call of the kernel.
ENTRY_BYTES = 24


def is_earlier(first: int, second: int) -> int:
    if load_word(first, 0) == load_word(second, 0):
        return load_word(first, 1) < load_word(second, 1)
    return load_word(first, 0) < load_word(second, 0)


def copy_entry(destination: int, source: int) -> None:
    store_word(destination, 0, load_word(source, 0))
    store_word(destination, 1, load_word(source, 1))
    store_word(destination, 2, load_word(source, 2))


def push_entry(control: int, entry: int) -> None:
    heap = load_word(control, HEAP)
    index = load_word(control, HEAP_SIZE)
    store_word(control, HEAP_SIZE, index + 1)
    while index and is_earlier(entry, heap + (index - 1) // 2 * ENTRY_BYTES):
        copy_entry(heap + index * ENTRY_BYTES, heap + (index - 1) // 2 * ENTRY_BYTES)
        index = (index - 1) // 2
    copy_entry(heap + index * ENTRY_BYTES, entry)


def pop_entry(control: int) -> None:
    heap = load_word(control, HEAP)
    size = load_word(control, HEAP_SIZE) - 1
    store_word(control, HEAP_SIZE, size)
    last = heap + size * ENTRY_BYTES
    index = 0
    child = 1
    while child < size:
        if child + 1 < size:
            child += is_earlier(heap + (child + 1) * ENTRY_BYTES, heap + child * ENTRY_BYTES)
        if is_earlier(heap + child * ENTRY_BYTES, last):
            copy_entry(heap + index * ENTRY_BYTES, heap + child * ENTRY_BYTES)
            index = child
            child = 2 * index + 1
        else:
            child = size
    copy_entry(heap + index * ENTRY_BYTES, last)


def apply_timer_changes(control: int, key_slot: int) -> None:
    """Register and delete the timers that the kernel has emitted as (time, is registration) pairs."""
    entry = allocate_words(3)
    changes = load_word(control, CHANGES)
    index = 0
    while index < load_word(load_word(control, CHANGE_COUNT_ADDRESS), 0):
        time = load_word(changes, load_word(control, CHANGE_CAPACITY) + index)
        store_word(entry, 0, key_slot)
        store_word(entry, 1, time)
        timer_slot = find_slot(load_word(control, TIMER_TABLE), entry)
        timer = get_row(load_word(control, TIMER_TABLE), timer_slot)
        if not load_word(changes, 2 * load_word(control, CHANGE_CAPACITY) + index):
            store_word(timer, TIMER_SEQUENCE_NUMBER, 0)
        elif not load_word(timer, TIMER_SEQUENCE_NUMBER):
            sequence_number = load_word(control, LAST_SEQUENCE_NUMBER) + 1
            store_word(control, LAST_SEQUENCE_NUMBER, sequence_number)
            store_word(timer, TIMER_SEQUENCE_NUMBER, sequence_number)
            store_word(entry, 0, time)
            store_word(entry, 1, sequence_number)
            store_word(entry, 2, timer_slot)
            push_entry(control, entry)
        index += 1
    store_word(load_word(control, CHANGE_COUNT_ADDRESS), 0, 0)
    store_word(control, CALL_COUNT, load_word(control, CALL_COUNT) + 1)


def swap_first_word(control: int, column: int, word: int) -> int:
    previous = load_word(load_word(control, column), 0)
    store_word(load_word(control, column), 0, word)
    return previous


def call_for_timer(control: int, timer: int) -> int:
    """Call the kernel with the timer in place of the first record. Return whether it has completed."""
    update_index = load_word(control, UPDATE_INDEX)
    slot = swap_first_word(control, SLOTS, load_word(timer, TIMER_KEY_SLOT))
    element = swap_first_word(control, ELEMENTS, -1 - update_index)
    timestamp = swap_first_word(control, TIMESTAMPS, load_word(timer, TIMER_TIME))
    watermark = swap_first_word(control, WATERMARKS, load_word(load_word(control, UPDATE_VALUES), update_index))
    is_completed = call_address(load_word(control, KERNEL), load_word(control, CONTEXT), 0, 1)
    swap_first_word(control, SLOTS, slot)
    swap_first_word(control, ELEMENTS, element)
    swap_first_word(control, TIMESTAMPS, timestamp)
    swap_first_word(control, WATERMARKS, watermark)
    return is_completed


def find_sorted_timer(control: int) -> int:
    """Return the row of the earliest sorted timer, or 0."""
    while load_word(control, NEXT_SORTED_SLOT) < load_word(control, SORTED_COUNT):
        timer = get_row(load_word(control, TIMER_TABLE), load_word(control, NEXT_SORTED_SLOT))
        sequence_number = load_word(timer, TIMER_SEQUENCE_NUMBER)
        if sequence_number and sequence_number <= load_word(control, LAST_SORTED_SEQUENCE_NUMBER):
            return timer
        store_word(control, NEXT_SORTED_SLOT, load_word(control, NEXT_SORTED_SLOT) + 1)
    return 0


def find_due_timer(control: int, watermark: int) -> int:
    """Return the row of the earliest timer if it is due, or else 0."""
    timer = find_sorted_timer(control)
    if timer and load_word(timer, TIMER_TIME) > watermark:
        timer = 0
    heap = load_word(control, HEAP)
    while load_word(control, HEAP_SIZE) and load_word(heap, 0) <= watermark:
        newer_timer = get_row(load_word(control, TIMER_TABLE), load_word(heap, 2))
        if load_word(newer_timer, TIMER_SEQUENCE_NUMBER) == load_word(heap, 1):
            if timer and load_word(timer, TIMER_TIME) <= load_word(heap, 0):
                return timer
            return newer_timer
        pop_entry(control)
    return timer


def fire_timer(control: int, timer: int) -> int:
    """Return whether the loop can continue. The timer's entry becomes stale."""
    if load_word(control, NEXT_SORTED_SLOT) + PREFETCH_DISTANCE < load_word(control, SORTED_COUNT):
        later_timer = get_row(load_word(control, TIMER_TABLE), load_word(control, NEXT_SORTED_SLOT) + PREFETCH_DISTANCE)
        prefetch(get_row(load_word(control, STATE_TABLE), load_word(later_timer, TIMER_KEY_SLOT)))
    if not load_word(control, TIMER_BUDGET) or not call_for_timer(control, timer):
        return 0
    store_word(control, TIMER_BUDGET, load_word(control, TIMER_BUDGET) - 1)
    store_word(timer, TIMER_SEQUENCE_NUMBER, 0)
    store_word(get_row(load_word(control, STATE_TABLE), load_word(timer, TIMER_KEY_SLOT)), 0, 1)
    apply_timer_changes(control, load_word(timer, TIMER_KEY_SLOT))
    return 1


def run_events(control: int) -> None:
    """Run until the batch ends, the kernel stops, the timer budget is used, or the timer table or heap is full."""
    timers = load_word(control, TIMER_TABLE)
    while load_word(timers, ROW_COUNT) + MAX_TIMER_CHANGES < load_word(timers, ROW_CAPACITY) and load_word(
        control, HEAP_SIZE
    ) + MAX_TIMER_CHANGES < load_word(control, HEAP_CAPACITY):
        index = load_word(control, RECORD_INDEX)
        update_index = load_word(control, UPDATE_INDEX)
        if (
            update_index < load_word(control, UPDATE_COUNT)
            and load_word(load_word(control, UPDATE_POSITIONS), update_index) <= index
        ):
            timer = find_due_timer(control, load_word(load_word(control, UPDATE_VALUES), update_index))
            if not timer:
                store_word(control, UPDATE_INDEX, update_index + 1)
            elif not fire_timer(control, timer):
                return
        else:
            if index == load_word(control, RECORD_COUNT):
                return
            if call_address(load_word(control, KERNEL), load_word(control, CONTEXT), index, index + 1) == index:
                return
            slot = load_word(load_word(control, SLOTS), index)
            store_word(get_row(load_word(control, STATE_TABLE), slot), 0, 1)
            apply_timer_changes(control, slot)
            store_word(control, RECORD_INDEX, index + 1)
