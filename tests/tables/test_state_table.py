"""The state table agrees with a list of rows through updates, spills, compactions, restores and rescaling."""

import random
from collections import Counter

import numpy as np
import polars as pl
import pytest

from tidegate.runtime.tables import state_table
from tidegate.runtime.tables.frames import KEY_PREFIX
from tidegate.runtime.tables.state_table import EXPIRY_COLUMN, StateTable
from tidegate.state.memory_manager import MemoryManager
from tidegate.state.segments import RestoredState, SubtaskState

KEY = f"{KEY_PREFIX}0"


def restore_table(table, memory, subtask=0, parallelism=1):
    restored = StateTable(memory, "test")
    states = [SubtaskState(0, table.snapshot_state())]
    restored.restore_state(RestoredState(states, subtask, parallelism, rescaled=parallelism > 1))
    return restored


def count_rows(table):
    return Counter(row for _, rows in table.iter_rows() for row in rows.rows())


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_table_matches_a_list_of_rows(budget, monkeypatch, tmp_path):
    monkeypatch.setenv("TIDEGATE_SPILL_DIR", str(tmp_path))
    monkeypatch.setattr(state_table, "_MIN_SPILL_BYTES", 500)
    monkeypatch.setattr(state_table, "_MIN_COMPACTION_ROWS", 50)
    rng, memory, expected = random.Random(budget), MemoryManager(budget), Counter()
    table, schema = StateTable(memory, "test"), {KEY: pl.Int64, "text": pl.String}
    for _ in range(100):
        keys = rng.sample([None, *range(40)], 5)
        matches = table.find_matches(pl.DataFrame({KEY: keys}, {KEY: rng.choice([pl.Int8, pl.Int64, pl.Float64])}))
        assert Counter(matches.rows.rows()) == {row: count for row, count in expected.items() if row[0] in keys}
        assert [keys[index] for index in matches.key_indices] == [row[0] for row in matches.rows.rows()]

        new_rows = [
            (rng.choice([None, *range(40)]), rng.choice([None, "", "é" * 20])) for _ in range(rng.randrange(30))
        ]
        table.update_rows(deleted_ids=matches.row_ids, new_rows=pl.DataFrame(new_rows, schema, orient="row"))
        expected = expected - Counter(matches.rows.rows()) + Counter(new_rows)
        if rng.random() < 0.2:
            table = restore_table(table, memory)

    assert sum((count_rows(restore_table(table, memory, subtask, 3)) for subtask in range(3)), Counter()) == expected


def test_snapshot_adds_only_the_changes():
    table = StateTable(MemoryManager(), "test")
    table.update_rows(new_rows=pl.DataFrame({KEY: np.arange(100_000)}))
    old_segments = table.snapshot_state()

    keys = pl.DataFrame({KEY: [5, 70_000]})
    table.update_rows(deleted_ids=table.find_matches(keys).row_ids, new_rows=keys)

    assert sum(len(segment.read()) for segment in table.snapshot_state() if segment not in old_segments) < 2000


def test_matches_of_a_hot_key_arrive_in_parts():
    table = StateTable(MemoryManager(), "test")
    table.update_rows(new_rows=pl.DataFrame({KEY: [7] * 20_000}))

    sizes = [len(matches.rows) for matches in table.iter_matches(pl.DataFrame({KEY: [7, 8, 7]}))]

    assert sum(sizes) == 40_000 and max(sizes) < 20_000


def test_expired_rows_are_removed():
    table = StateTable(MemoryManager(), "test")
    table.update_rows(new_rows=pl.DataFrame({KEY: range(100), EXPIRY_COLUMN: range(100)}))

    assert pl.concat(table.pop_expired_rows(49, [KEY]))[KEY].to_list() == list(range(50))
    assert not list(table.pop_expired_rows(49, [KEY])) and len(table) == 50
