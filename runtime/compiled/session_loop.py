"""Native functions that find or create each record's session, and call a kernel to add the record to it.

The sessions of a key are rows of a table, linked from the newest to the oldest. A link is a slot plus 1, or 0.
"""

from tidegate.compiler.backend.library import ABANDONED, ROW_CAPACITY, ROW_COUNT, STATUS, get_row
from tidegate.compiler.backend.primitives import call_address, load_word, store_word

# The words of the control block. From `KEY_SLOTS` on, each is the address of an array with a word for each record.
KERNEL, CONTEXT, KEY_TABLE, NEWEST_LINK_INDEX, SESSION_TABLE, GAP = range(6)
KEY_SLOTS, TIMESTAMPS, OPERATOR_WATERMARKS, EFFECTIVE_WATERMARKS, SLOTS, MERGED_SLOTS, CONTROL_SIZE = range(6, 13)

IS_DIRTY, KEY_SLOT, OLDER_LINK, START, END, ACCUMULATOR_TAG = range(6)  # The first words of a session's row.
NO_SLOT = -1
MAX_SKIPPED_SESSIONS = 256  # CPython finds a session that has more newer ones, by binary search.


def load_input(control: int, column: int, index: int) -> int:
    return load_word(load_word(control, column), index)


def get_open_session(control: int, link: int, watermark: int) -> int:
    """Return the row to which the word at `link` refers, or 0. A session that is due fires after the batch."""
    if not load_word(link, 0):
        return 0
    session = get_row(load_word(control, SESSION_TABLE), load_word(link, 0) - 1)
    if load_word(session, END) - 1 <= watermark:
        return 0
    return session


def call_kernel(control: int, index: int, slot: int, merged_slot: int) -> int:
    """Return whether the kernel has added the record at `index`."""
    store_word(load_word(control, SLOTS), index, slot)
    store_word(load_word(control, MERGED_SLOTS), index, merged_slot)
    return call_address(load_word(control, KERNEL), load_word(control, CONTEXT), index, index + 1) - index


def create_session(control: int, index: int, link: int) -> int:
    """Insert a session at `link`, unless the record is late. Return whether the record is processed."""
    table = load_word(control, SESSION_TABLE)
    slot = load_word(table, ROW_COUNT)
    end = load_input(control, TIMESTAMPS, index) + load_word(control, GAP)
    if end - 1 <= load_input(control, EFFECTIVE_WATERMARKS, index):
        store_word(load_word(control, SLOTS), index, NO_SLOT)
        return 1
    if slot == load_word(table, ROW_CAPACITY) or not call_kernel(control, index, slot, NO_SLOT):
        return 0
    session = get_row(table, slot)
    store_word(table, ROW_COUNT, slot + 1)
    store_word(session, IS_DIRTY, 1)
    store_word(session, KEY_SLOT, load_input(control, KEY_SLOTS, index))
    store_word(session, OLDER_LINK, load_word(link, 0))
    store_word(session, START, load_input(control, TIMESTAMPS, index))
    store_word(session, END, end)
    store_word(link, 0, slot + 1)
    return 1


def extend_session(control: int, index: int, link: int, session: int) -> int:
    """Return whether the record is processed. No session is shorter than the gap, so it overlaps at most two."""
    start = load_input(control, TIMESTAMPS, index)
    end = start + load_word(control, GAP)
    if end < load_word(session, END):
        end = load_word(session, END)
    older = get_open_session(control, session + 8 * OLDER_LINK, load_input(control, OPERATOR_WATERMARKS, index))
    slot = load_word(link, 0) - 1
    merged_slot = NO_SLOT
    if older and load_word(older, END) >= start:
        merged_slot = slot
        slot = load_word(session, OLDER_LINK) - 1
    if not call_kernel(control, index, slot, merged_slot):
        return 0
    if merged_slot != NO_SLOT:
        store_word(session, ACCUMULATOR_TAG, 0)
        store_word(link, 0, slot + 1)
        session = older
    store_word(session, IS_DIRTY, 1)
    store_word(session, END, end)
    if start < load_word(session, START):
        store_word(session, START, start)
    return 1


def add_record(control: int, index: int) -> int:
    """Return whether the record at `index` is processed."""
    time = load_input(control, TIMESTAMPS, index)
    watermark = load_input(control, OPERATOR_WATERMARKS, index)
    link = get_row(load_word(control, KEY_TABLE), load_input(control, KEY_SLOTS, index))
    link += 8 * load_word(control, NEWEST_LINK_INDEX)
    session = get_open_session(control, link, watermark)
    skipped_count = 0
    while session and load_word(session, START) > time + load_word(control, GAP):
        skipped_count += 1
        if skipped_count > MAX_SKIPPED_SESSIONS:
            store_word(load_word(control, CONTEXT), STATUS, ABANDONED)
            return 0
        link = session + 8 * OLDER_LINK
        session = get_open_session(control, link, watermark)
    if session and load_word(session, END) >= time:
        return extend_session(control, index, link, session)
    return create_session(control, index, link)


def add_records(control: int, start: int, stop: int) -> int:
    """Return the index of the first unprocessed record. The kernel has stopped at it, or the session table is full."""
    while start < stop and add_record(control, start):
        start += 1
    return start
