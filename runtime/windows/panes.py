"""A pane is the state of one key in one window. It is a built-in list, so that checkpoints refer to no engine class.

A key's state maps each tag to its pane. The tag is (start, end), or the start alone for merging windows, whose end
changes.
"""

from typing import Any

type Pane = list[Any]

START, END = 0, 1
CONTENTS = 2  # The fold's accumulator, or EMPTY.
FIRING_COUNT = 3
TIMER_TIME = 4  # The time of the operator's timer for the pane, or None if no timer closes it.
STATE = 5  # The state and timers of the trigger and the window function, or None.

EMPTY: Any = ...  # Not None, which is a valid accumulator.
PANES_BY_START = "#panes"  # In a key's state, for merging windows: a `SortedList` of its panes.
