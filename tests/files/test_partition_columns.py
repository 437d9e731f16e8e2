from pathlib import Path

import polars as pl
import pytest

from support.files import UnboundedSourceDriver, iter_chunks, read_valid_records
from tidegate import CsvSource, DataError, JsonSource, ParquetSource


def write_partition(directory, write=pl.DataFrame.write_csv, **columns):
    Path(directory).mkdir(parents=True)
    write(pl.DataFrame({"n": [1], **columns}), f"{directory}/data")


@pytest.mark.parametrize(
    ("source", "write"),
    [
        (CsvSource, pl.DataFrame.write_csv),
        (JsonSource, pl.DataFrame.write_ndjson),
        (ParquetSource, pl.DataFrame.write_parquet),
    ],
)
@pytest.mark.parametrize("pattern", ["run=1/in", "run=1/in/**/data"])
def test_directories_become_columns(source, write, pattern):
    for directory in "_land=NO/batch/day=3", "_land=a%2Fb/day=__HIVE_DEFAULT_PARTITION__", "_temporary/day=4":
        write_partition(f"run=1/in/{directory}", write)
    assert source(pattern).schema() == {"n": pl.Int64, "_land": pl.String, "day": pl.Int64}
    assert read_valid_records(source(pattern)) == [
        {"n": 1, "_land": "NO", "day": 3},
        {"n": 1, "_land": "a/b", "day": None},
    ]
    chunk = next(iter_chunks(source(pattern), columns=["n"]))
    assert (chunk.records.rows(), chunk.whole().rows()) == ([(1,)], [(1, "NO", 3)])


def test_column_in_file_takes_precedence():
    write_partition("in/day=3", day=["Tuesday"])
    assert read_valid_records(CsvSource("in")) == [{"n": 1, "day": "Tuesday"}]


def test_partition_column_accepts_declared_type_and_name_variant():
    write_partition("in/Shop_Id=3")
    source = CsvSource("in", types={"shop_id": str})
    assert source.resolve_column("shop_id")
    assert read_valid_records(source, columns=["n", "shop_id"]) == [{"n": 1, "shop_id": "3"}]


def test_first_watched_partition_determines_type_across_restarts():
    watcher = UnboundedSourceDriver(CsvSource("in", watch=True), Path("state"))
    write_partition("in/month=12")
    watcher.read_until_caught_up()
    watcher.take_checkpoint()
    watcher.simulate_crash()
    write_partition("in/month=01")
    assert [row["month"] for row in watcher.read_until_caught_up()] == [12, 1]
    write_partition("in/month=unknown")
    with pytest.raises(DataError, match="month=unknown"):
        watcher.read_until_caught_up()
