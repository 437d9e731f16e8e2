"""A rollback restores the state exactly, and a commit leaves it as plain containers would be."""

import copy
import heapq
import pickle
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import msgspec
import pytest

from tidegate.runtime.ownership.undo_log import UndoLog


@dataclass
class Profile:
    visits: list


SEQUENCE_CHANGES = [
    lambda items, n: items.append([n]),
    lambda items, n: items.extend([[n], [n]]),
    lambda items, n: items.pop().append(n),
    lambda items, n: items[n % len(items)].append(n),
    lambda items, n: items[-1].append(n),
    lambda items, n: items.__setitem__(n % len(items), [n]),
    lambda items, n: items.__delitem__(0),
    lambda items, n: items.insert(0, items.pop()),
    lambda items, n: items.reverse(),
    lambda items, n: [item.append(n) for item in items],
]
DICT_CHANGES = [
    lambda entries, n: entries.__setitem__(n, [n]),
    lambda entries, n: entries.setdefault(n, []).append(n),
    lambda entries, n: entries.get(n, []).append(n),
    lambda entries, n: entries.pop(n, []).append(n),
    lambda entries, n: entries.popitem()[1].append(n),
    lambda entries, n: entries.__delitem__(next(iter(entries))),
    lambda entries, n: entries.update({n: [], -n: []}),
    lambda entries, n: [item.append(n) for item in entries.values()],
]
CONTAINERS = {
    "list": (
        lambda size: [[n] for n in range(size)],
        [*SEQUENCE_CHANGES, lambda items, n: items.sort(), lambda items, n: [item.append(n) for item in items[1:3]]],
    ),
    "deque": (
        lambda size: deque(([n] for n in range(size)), size + 2),
        [*SEQUENCE_CHANGES, lambda items, n: items.appendleft([n]), lambda items, n: items.popleft().append(n)],
    ),
    "dict": (lambda size: {n: [n] for n in range(size)}, DICT_CHANGES),
    "defaultdict": (
        lambda size: defaultdict(list, {n: [n] for n in range(size)}),
        [*DICT_CHANGES, lambda entries, n: entries[n].append(n)],
    ),
    "Counter": (
        lambda size: Counter(range(size)),
        [
            lambda counts, n: counts.update([n, n]),
            lambda counts, n: counts.__delitem__(n),
            lambda counts, n: counts.subtract([n]),
        ],
    ),
    "set": (
        lambda size: set(range(size)),
        [lambda items, n: items.add(n), lambda items, n: items.discard(n), lambda items, n: items.__ior__({n, -n})],
    ),
}


@dataclass(slots=True, frozen=True)
class SlotsProfile:
    visits: list


class StructProfile(msgspec.Struct, frozen=True):
    visits: list


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_random_changes_match_those_of_plain_containers(kind, size):
    create_container, changes = CONTAINERS[kind]
    generator, log = random.Random(0), UndoLog()
    state, expected = ({"value": (1, Profile(create_container(size)))} for _ in range(2))
    for _ in range(150):
        log.begin_call()
        log.protect_state(state)
        changed = copy.deepcopy(expected)
        for _ in range(generator.randrange(4)):
            if len(changed["value"][1].visits) > 1:
                change, argument = generator.choice(changes), generator.randrange(60)
                for target in state, changed:
                    change(target["value"][1].visits, argument)
        if generator.random() < 0.5:
            log.roll_back()
        else:
            log.commit()
            expected = changed
        assert state == expected
    restored = pickle.loads(pickle.dumps(state))
    assert (restored, type(restored["value"][1].visits)) == (expected, type(create_container(0)))


@pytest.mark.parametrize("profile_type", [Profile, SlotsProfile, StructProfile])
def test_a_large_container_is_copied_only_once(profile_type):
    log, state, identities = UndoLog(), {"profile": profile_type(list(range(1000)))}, []
    for finish in log.commit, log.roll_back, log.commit:
        log.begin_call()
        log.protect_state(state)
        state["profile"].visits.append(len(identities))
        finish()
        identities.append(id(state["profile"].visits))
    assert (len(set(identities)), state["profile"].visits[999:]) == (1, [999, 0, 2])


def test_a_heap_is_restored():
    def push_item(heap):
        heapq.heappush(heap, -1)

    log, state = UndoLog(), {"heap": list(range(100))}
    log.inspect_functions(push_item)
    log.begin_call()
    log.protect_state(state)
    push_item(state["heap"])
    log.roll_back()
    assert state == {"heap": list(range(100))}
