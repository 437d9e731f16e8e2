import random
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tidegate import CsvSource, DataError, ParquetSource, PlanError
from tidegate.runtime.batch import Batch
from tidegate.runtime.context import OperatorContext, SubtaskContext
from tidegate.runtime.operators.lookup_join import LookupJoinOperator, infer_lookup_schema


def run_lookup(source, records, on, how="left"):
    lookup = LookupJoinOperator(
        OperatorContext("lookup", SubtaskContext("job", "run", 0, 0, 1, Path(), time.time), print), source, on, how
    )
    lookup.open()
    (batch,) = lookup.process_batch(Batch(records, timestamps=np.arange(len(records))))
    return batch


@pytest.mark.parametrize("how", ["left", "inner"])
@pytest.mark.parametrize("on", [["a"], ["b"], ["a", "b"]])
def test_lookup_matches_polars_join(on, how):
    rng = random.Random(1)

    def generate_frame(row_count):
        keys = {"a": rng.choices([*range(-20, 20), None], k=row_count), "b": rng.choices([*"xyzw", None], k=row_count)}
        return pl.DataFrame(keys | {"n": range(row_count)})

    table, stream = generate_frame(60).unique(on).cast({"a": pl.Int32}), generate_frame(300)
    table.write_parquet("table.parquet")
    batch = run_lookup(ParquetSource("table.parquet"), stream, on, how)
    expected = stream.join(table, on, how, maintain_order="left")
    assert batch.records.equals(expected) and batch.timestamps.tolist() == expected["n"].to_list()
    assert infer_lookup_schema(stream.schema, table.schema, on) == batch.records.schema


def test_keys_match_by_value_and_columns_by_normalized_name(write_file):
    source = CsvSource(write_file("t.csv", "User ID,name\n1,ann\n"))
    records = [{"user_id": 1.0}, {"user_id": 1.5}, {"user_id": None}]
    assert run_lookup(source, records, ["user_id"]).records["name"].to_list() == ["ann", None, None]
    assert run_lookup(source, records[2:], ["user_id"]).records["name"].to_list() == [None]
    assert run_lookup(CsvSource(write_file("t.csv", "id,name\n")), [{"id": 1}], ["id"]).records.rows() == [(1, None)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,a\n1,b", "more than one row for {'id': 1}"),
        ("1,a\n2\n3,c", "t.csv, line 3"),
        ("007,a", "nothing would match"),
    ],
)
def test_invalid_lookup_table_is_rejected(write_file, rows, message):
    with pytest.raises(DataError, match=message):
        run_lookup(CsvSource(write_file("t.csv", "id,name\n" + rows)), [{"id": 1}], ["id"])


def test_unknown_columns_raise_plan_error():
    schema = pl.Schema({"id": pl.Int64})
    assert infer_lookup_schema(None, schema, ["id"]) is None
    for stream, table, side in (schema, None, "stream"), (None, schema, "table"):
        with pytest.raises(PlanError, match=f"the {side} has no column 'key'"):
            infer_lookup_schema(stream, table, ["key"])
