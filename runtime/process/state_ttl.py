"""State TTL. Each state entry has one timer, which is rescheduled only when it fires, so writes do not update it."""

from collections import deque
from typing import Any, Protocol

from tidegate.runtime.durations import MAX_TIME
from tidegate.runtime.process.timers import TimerEntry, TimerQueue

# In a key's state: {(state name, map key or None): [time domain, timer time, deadline of each of the entry's values]}.
EXPIRIES_KEY = "#expiries"


class ExpiringState(Protocol):
    def _retain_newest(self, key_state: dict[Any, Any], entry: Any, count: int) -> None: ...


class StateTtlManager:
    def __init__(self, timers: tuple[TimerQueue, TimerQueue]) -> None:
        self.states: dict[str, ExpiringState] = {}  # The states with a TTL, by name.
        self._timers = timers
        self._has_restored_timers = False

    @property
    def is_enabled(self) -> bool:
        return self._has_restored_timers or bool(self.states)

    def has_timers(self, key_state: dict[Any, Any]) -> bool:
        return EXPIRIES_KEY in key_state

    def restore_timers(self, key: Any, key_state: dict[Any, Any]) -> None:
        for entry_id, (time_domain, time, _) in key_state.get(EXPIRIES_KEY, {}).items():
            self._has_restored_timers = True
            self._timers[time_domain].add_timer(time, (key, (EXPIRIES_KEY, entry_id)), high_priority=True)

    def record_write(
        self,
        key: Any,
        key_state: dict[Any, Any],
        entry_id: tuple[str, Any],
        time_domain: int,
        deadline: int,
        preceding_count: int,
    ) -> None:
        """Record the `deadline` of a value written to `entry_id`. `preceding_count` older values remain in it."""
        deadline = min(deadline, MAX_TIME)
        expiries = key_state.setdefault(EXPIRIES_KEY, {})
        if (expiry := expiries.get(entry_id)) is None:
            expiries[entry_id] = [time_domain, deadline, [deadline]]
            self._timers[time_domain].add_timer(deadline, (key, (EXPIRIES_KEY, entry_id)), high_priority=True)
            return
        deadline = max(deadline, expiry[2][-1])
        if not preceding_count:
            expiry[2] = [deadline]
        elif isinstance(expiry[2], deque):
            expiry[2].append(deadline)
        else:
            expiry[2] = deque((*expiry[2], deadline))

    def expire_entries(
        self, time: int, entries: list[TimerEntry], state_by_key: dict[Any, dict[Any, Any]]
    ) -> list[TimerEntry]:
        """Process the TTL timers in `entries`, and return the other entries."""
        others = []
        for key, tag in entries:
            if type(tag) is not tuple or tag[0] != EXPIRIES_KEY:
                others.append((key, tag))
                continue
            key_state, (name, entry) = state_by_key.get(key, {}), tag[1]
            if not (expiry := key_state.get(EXPIRIES_KEY, {}).get(tag[1])) or expiry[1] != time:
                continue  # The write that set this timer was rolled back.
            time_domain, _, deadlines = expiry
            while deadlines and deadlines[0] <= time:
                del deadlines[0]
            if name in self.states:
                self.states[name]._retain_newest(key_state, entry, len(deadlines))
            if deadlines:
                expiry[1] = deadlines[0]
                self._timers[time_domain].add_timer(deadlines[0], (key, tag), high_priority=True)
            else:
                del key_state[EXPIRIES_KEY][tag[1]]
                if not key_state[EXPIRIES_KEY]:
                    del key_state[EXPIRIES_KEY]
        return others
