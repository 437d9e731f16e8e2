"""Compares keyed state and timers with in-memory reference models, across spills, snapshots and restores."""

import gc
import os
import random
import tracemalloc

import pytest

from tidegate.runtime.durations import MAX_TIME, MIN_TIME
from tidegate.runtime.process.timers import NEVER, TimerQueue
from tidegate.state.keyed import KeyedState
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, SubtaskState


def restore_keyed_state(snapshots, budget, subtask=0, parallelism=1):
    state = KeyedState(MemoryManager(budget))
    state.restore_state(
        RestoredState(
            [SubtaskState(0, segments) for segments in snapshots], subtask, parallelism, parallelism != len(snapshots)
        )
    )
    return state


def count_rows(segments):
    return sum(len(segment.load_value()[0]) for segment in segments)


@pytest.mark.parametrize("seed", range(4))
def test_every_snapshot_restores_under_any_budget_and_parallelism(seed, small_read_budget):
    rng, budgets = random.Random(seed), [0, 5000, 30_000, 1 << 30]
    keys = [-1, -2, None, *range(150), *(f"k{n}" for n in range(50)), *((n, "x") for n in range(50))]
    state, model = KeyedState(MemoryManager(budgets[seed % 4])), {}
    for iteration in range(300):
        delete_probability = 0.9 if iteration // 60 % 2 else 0.2
        with state.pin_keys(sampled_keys := set(rng.sample(keys, rng.randint(1, 25)))):
            for key in sampled_keys:
                assert state.state_by_key.get(key) == model.get(key)
                for state_by_key in (state.state_by_key, model):
                    state_by_key.setdefault(key, []).append(iteration)
                if rng.random() < delete_probability:
                    del state.state_by_key[key], model[key]
        if rng.random() < 0.2:
            snapshot, budget = state.snapshot_state(), rng.choice(budgets)
            halves = [restore_keyed_state([snapshot], budget, subtask, 2).snapshot_state() for subtask in (0, 1)]
            assert dict(restore_keyed_state(halves, budget).iter_entries()) == model
            if rng.random() < 0.2:
                state = restore_keyed_state([snapshot], budget)
    assert sorted(state.iter_entries(), key=repr) == sorted(model.items(), key=repr)


def test_equal_keys_of_different_types_share_spilled_state():
    state = KeyedState(MemoryManager(0))
    with state.pin_keys(keys := [1, ("a", 2), "last"]):
        state.state_by_key.update(dict.fromkeys(keys, "kept"))
    assert list(state.state_by_key) == ["last"]

    with state.pin_keys([1.0, ("a", 2.0)]):
        assert state.state_by_key[True] == state.state_by_key["a", 2] == "kept"


@pytest.mark.parametrize("snapshots_every", [1, 10_000])
def test_snapshot_size_is_bounded_by_state_size_not_update_count(snapshots_every, small_read_budget):
    rng, state = random.Random(0), KeyedState(MemoryManager(10_000))
    for iteration in range(1, 500):
        with state.pin_keys(keys := rng.sample(range(400), 20)):
            state.state_by_key.update({key: [iteration] for key in keys})
        if iteration % snapshots_every == 0:
            state.snapshot_state()

    assert count_rows(state.snapshot_state()) < 4 * 400


def test_snapshot_of_spilled_state_writes_only_dirty_keys():
    state = KeyedState(MemoryManager(100_000))
    for start in range(0, 20_000, 500):
        with state.pin_keys(keys := range(start, start + 500)):
            state.state_by_key.update({key: [key] for key in keys})
    before = state.snapshot_state()
    with state.pin_keys([5, 19_999]):
        state.state_by_key[5].append("more")

    assert count_rows(set(state.snapshot_state()) - set(before)) == 2


def test_restore_returns_whether_any_spilled_state_matches_predicate(small_read_budget):
    state = KeyedState(MemoryManager(0))
    with state.pin_keys(keys := range(500)):
        state.state_by_key.update({key: [key] for key in keys})
    saved = RestoredState([SubtaskState(0, state.snapshot_state())], 0, 1, rescaled=False)

    assert KeyedState(MemoryManager(0)).restore_state(saved, [250].__eq__)
    assert not KeyedState(MemoryManager(0)).restore_state(saved, [500].__eq__)


def test_filling_saving_and_rescaling_stay_near_the_budget():
    budget, count = 8 << 20, 16_000  # The state is eight times as large.
    tracemalloc.start()
    try:
        state = KeyedState(MemoryManager(budget))
        for start in range(0, count, 100):
            with state.pin_keys(keys := range(start, start + 100)):
                state.state_by_key.update({key: [key.to_bytes(4) * 1024] for key in keys})
        snapshot = state.snapshot_state()
        del state
        gc.collect()
        half = restore_keyed_state([snapshot], budget, 1, 2)
        half.snapshot_state()
        intact = sum(key_state == [key.to_bytes(4) * 1024] for key, key_state in half.iter_entries())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert intact == len(half) == pytest.approx(count / 2, rel=0.05)
    assert peak < 2.5 * budget


def test_few_large_keys_accessed_round_robin_stop_spilling():
    state = KeyedState(MemoryManager(0))
    for iteration in range(100):
        with state.pin_keys([iteration % 10]):
            state.state_by_key.setdefault(iteration % 10, [bytes(100_000)]).append(iteration)

    assert len(state.state_by_key) == 10


def test_active_step_evicts_state_of_idle_step():
    memory = MemoryManager(1 << 20)
    idle, busy = KeyedState(memory), KeyedState(memory)
    for state, count in (idle, 800), (busy, 5000):
        for key in range(count):
            with state.pin_keys([key]):
                state.state_by_key[key] = [os.urandom(1000)]

    assert len(idle.state_by_key) < 600 and len(idle.state_by_key) + len(busy.state_by_key) < 1000


@pytest.mark.parametrize("seed", range(10))
def test_spilled_timers_keep_their_order(seed):
    rng, spilling, in_memory = random.Random(seed), TimerQueue(MemoryManager()), TimerQueue(MemoryManager())

    def pop_until(queue, limit):
        fired = []
        while queue.earliest_time <= limit:
            time, entries = queue.pop_earliest()
            fired += [(time, entry) for entry in entries]
        return fired

    for iteration in range(60):
        for number in range(rng.choice([3, 40, 2500 * (iteration == 7)])):
            time = (
                rng.choice([MIN_TIME, MAX_TIME, rng.randint(-100, 100), rng.randint(-100, 100)])
                if iteration != 7
                else 50
            )
            for queue in (spilling, in_memory):
                queue.add_timer(time, ((iteration, number), None), high_priority=number % 7 == 0)
        if rng.random() < 0.5:
            spilling.spill_to_disk(1)
        assert pop_until(spilling, iteration * 2 - 120) == pop_until(in_memory, iteration * 2 - 120)
    assert pop_until(spilling, MAX_TIME) == pop_until(in_memory, MAX_TIME) != []
    assert spilling.earliest_time == NEVER and spilling.spillable_bytes == 0


def test_unwritable_spill_directory_error_names_path_and_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TIDEGATE_SPILL_DIR", str(tmp_path / "file"))

    with pytest.raises(OSError, match=r"Cannot spill state to .*file.*TIDEGATE_SPILL_DIR"):
        MemoryManager(0).create_spill_file()
