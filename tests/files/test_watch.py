"""A source that watches a directory emits each line exactly once."""

import gzip
import lzma
import os
import random
import shutil
from collections import Counter
from itertools import count
from pathlib import Path

import polars as pl
import pytest

from support.files import UnboundedSourceDriver, copy_source
from tidegate import CsvSource, JsonSource, ParquetSource, TextSource
from tidegate.runtime.source import ReadContext


def append_text(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "a") as file:
        file.write(text)


def create_watcher(path="in", source=TextSource):
    return UnboundedSourceDriver(source(path, watch=True), Path("state"))


def rotate_by_rename(name):
    os.rename("in/app.log", name)


def rotate_by_copytruncate(name):
    shutil.copy("in/app.log", name)
    os.truncate("in/app.log", 0)


def rotate_by_gzip(name):
    Path(name + ".gz").write_bytes(gzip.compress(Path("in/app.log").read_bytes()))
    os.remove("in/app.log")


def rotate_by_xz(name):
    Path(name + ".xz").write_bytes(lzma.compress(Path("in/app.log").read_bytes()))
    os.remove("in/app.log")


def test_new_and_growing_files():
    watcher = create_watcher()
    assert watcher.read_until_caught_up() == []
    append_text("in/a", "one\ntw")
    assert watcher.read_until_caught_up() == ["one"]
    watcher.take_checkpoint()
    watcher.simulate_crash()
    append_text("in/a", "o\n")
    append_text("old", "three\n")
    os.utime("old", (0, 0))
    os.rename("old", "in/old")
    assert watcher.read_until_caught_up() == ["one", "two", "three"]


@pytest.mark.parametrize("pattern", ["in", "in/*.log", "in/app.log"])
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copytruncate, rotate_by_gzip])
@pytest.mark.parametrize("crash", [False, True])
def test_rotation_is_exactly_once(pattern, rotate, crash):
    append_text("in/app.log", "n\n1\n")
    watcher = create_watcher(pattern, CsvSource)
    watcher.read_until_caught_up()
    watcher.take_checkpoint()
    append_text("in/app.log", "2\n")
    rotate("in/app.log.1")
    append_text("in/app.log", "n\n3\n4\n5\n")
    if crash:
        watcher.simulate_crash()
    assert [row["n"] for row in watcher.read_until_caught_up()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("pattern", ["in", "in/app.log"])
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copytruncate, rotate_by_xz])
@pytest.mark.parametrize("name", ["in/app-2026-03-0{}-1.log", "in/app.{}.log", "in/old/app.log.{}", "old/app.log.{}"])
def test_other_rotation_names_and_directories(pattern, rotate, name):
    append_text("in/app.log", "1\n")
    Path(name).parent.mkdir(exist_ok=True)
    watcher = create_watcher(pattern)
    watcher.read_until_caught_up()
    watcher.take_checkpoint()
    append_text("in/app.log", "2\n")
    rotate(name.format(1))
    append_text("in/app.log", "3\n")
    assert watcher.read_until_caught_up() == ["1", "2", "3"]
    append_text("in/app.log", "4\n")
    rotate(name.format(2))
    append_text("in/app.log", "5\n")
    watcher.simulate_crash()
    assert sorted(watcher.read_until_caught_up()) == ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize("is_rotation", [True, False])
def test_numbered_file_is_not_read_again_when_it_is_compressed(is_rotation):
    append_text("in/app.log", "1\n")
    watcher = create_watcher()
    watcher.read_until_caught_up()
    if is_rotation:
        rotate_by_rename("in/app-1.log")
    append_text("in/app-1.log", "2\n")
    append_text("in/app.log", "3\n")
    watcher.read_until_caught_up()
    Path("in/app-1.log.gz").write_bytes(gzip.compress(Path("in/app-1.log").read_bytes()))
    watcher.read_until_caught_up()
    os.remove("in/app-1.log")
    assert sorted(watcher.read_until_caught_up()) == ["1", "2", "3"]


def test_log_of_another_service_is_not_a_rotation():
    for name, text in ("in/app.log", "n\n1\n"), ("other/app.log", "n\n"), ("other/app.log.1", "n\n1\n7\n"):
        append_text(name, text)
    watcher = create_watcher("in/app.log")
    watcher.read_until_caught_up()
    Path("in/app.log").write_text("2\n")
    assert watcher.read_until_caught_up() == ["n", "1", "2"]


def test_numeric_suffix_is_a_rotation_only_of_a_log():
    for name in "10.0.0.1", "10.0.0.2", "syslog", "syslog.1", "app.log.1", "app.log.2":
        append_text(f"in/{name}", "line\n")
    (source := TextSource("in", watch=True)).setup(ReadContext(Path("state")))
    assert source.splits() == ["in/10.0.0.1", "in/10.0.0.2", "in/app.log", "in/syslog"]


def test_copytruncate_with_writer_that_keeps_its_offset():
    os.mkdir("in")
    watcher = create_watcher()
    with open("in/app.log", "w", buffering=1) as log:
        for n in range(4):
            log.write(f"{n}\n")
            watcher.read_until_caught_up()
            rotate_by_copytruncate(f"in/app.log.{n}")
    assert watcher.read_until_caught_up() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_renamed_file_is_read_exactly_once(checkpoint):
    append_text("in/upload.part", "one\n")
    watcher = create_watcher()
    watcher.read_until_caught_up()
    if checkpoint:
        watcher.take_checkpoint()
    append_text("in/upload.part", "two\n")
    os.rename("in/upload.part", "in/done.txt")
    assert watcher.read_until_caught_up() == ["one", "two"]
    watcher.simulate_crash()
    assert watcher.read_until_caught_up() == ["one", "two"]


def test_lines_between_copy_and_truncate_are_not_duplicated():
    append_text("in/app.log", "one\n")
    watcher = create_watcher()
    shutil.copy("in/app.log", "in/app.log.1")
    append_text("in/app.log", "two\n")
    watcher.read_until_caught_up()
    os.truncate("in/app.log", 0)
    append_text("in/app.log", "three\n")
    assert watcher.read_until_caught_up() == ["one", "two", "three"]


def test_file_replaced_by_longer_version_resumes_at_offset():
    append_text("in/a", "one\n")
    watcher = create_watcher()
    watcher.read_until_caught_up()
    append_text("new", "one\ntwo\n")
    os.replace("new", "in/a")
    assert watcher.read_until_caught_up() == ["one", "two"]


def test_deleted_files_with_identical_prefixes_are_each_read():
    watcher = create_watcher(source=CsvSource)
    for n in range(12):
        append_text(f"in/drop{n}.csv", f"n\n1\n{n}\n")  # Most file systems reuse the inode.
        assert len(watcher.read_until_caught_up()) == 2 * n + 2
        os.remove(f"in/drop{n}.csv")
    append_text("in/x.csv", "n\n1\n")
    append_text("in/y.csv", "n\n1\n")
    assert len(watcher.read_until_caught_up()) == 26


def test_earlier_rotations_outside_pattern_are_ignored():
    append_text("in/app.log.1", "old\n")
    append_text("in/app.log", "new\n")
    assert create_watcher("in/app.log").read_until_caught_up() == ["new"]
    shutil.rmtree("state")
    assert create_watcher("in").read_until_caught_up() == ["old", "new"]


def test_unterminated_last_line_is_read_only_when_complete():
    append_text("in/a.jsonl", '{"n": 1}')
    watcher = create_watcher(source=JsonSource)
    assert watcher.read_until_caught_up() == [{"n": 1}]
    append_text("in/a.jsonl", '\n{"n": 2}\n')
    assert (watcher.read_until_caught_up(), watcher.rejected) == ([{"n": 1}, {"n": 2}], [])
    append_text("logs/a", "old")
    os.utime("logs/a", (0, 0))
    append_text("logs/b", "half")
    watcher = create_watcher("logs")
    assert watcher.read_until_caught_up() == ["old"]
    append_text("logs/a", "er\nnext\n")
    assert watcher.read_until_caught_up() == ["old", "next"]
    assert [(where, text) for where, _, text in watcher.rejected] == [("logs/a, line 1", "er")]


def test_parquet_is_read_when_it_is_complete():
    pl.DataFrame({"n": [1, 2]}).write_parquet("whole")
    os.mkdir("in")
    Path("in/a.parquet").write_bytes(Path("whole").read_bytes()[:-5])
    watcher = create_watcher(source=ParquetSource)
    assert watcher.read_until_caught_up() == []
    shutil.copy("whole", "in/a.parquet")
    assert watcher.read_until_caught_up() == [{"n": 1}, {"n": 2}]
    watcher.take_checkpoint()
    watcher.simulate_crash()
    assert len(watcher.read_until_caught_up()) == 2


@pytest.mark.parametrize("seed", range(40))
def test_random_writes_rotations_and_crashes_are_exactly_once(seed):
    rng, written, rotations = random.Random(seed), [], count(1)
    os.mkdir("in")
    watcher = create_watcher()

    def write_line():
        if not os.path.exists("in/app.log") or not os.path.getsize("in/app.log"):
            written.append("starting")
            append_text("in/app.log", "starting\n")
        written.append(f"line {len(written)}")
        append_text("in/app.log", written[-1] + "\n")

    def rotate_log():
        write_line()
        rotate = rng.choice([rotate_by_rename, rotate_by_copytruncate, rotate_by_gzip, rotate_by_xz])
        rotate(["in/app.log.{}", "in/app-2026-03-04-{}.log"][seed % 2].format(next(rotations)))

    def rename_log():
        write_line()
        rotate_by_rename(f"in/app-{next(rotations)}.log")

    for _ in range(60):
        actions = [
            write_line,
            rotate_log,
            rename_log,
            lambda: watcher.poll_splits(rng.choice([1, 99])),
            watcher.take_checkpoint,
            watcher.simulate_crash,
        ]
        rng.choices(actions, [4, 1, 0.3, 4, 1, 1])[0]()
    assert Counter(watcher.read_until_caught_up()) == Counter(written)


def test_restore_does_not_require_shared_metadata_files():
    append_text("in/a.txt", "one\n")
    watcher = create_watcher()
    watcher.read_until_caught_up()
    os.rename("in/a.txt", "in/a.done")
    watcher.read_until_caught_up()
    watcher.take_checkpoint()
    shutil.rmtree("state")
    watcher.simulate_crash()
    assert watcher.read_until_caught_up() == ["one"]


def test_first_file_determines_column_type():
    watcher = create_watcher(source=CsvSource)
    append_text("in/a.csv", "shop,n\n007,1\n123,1\n")
    watcher.read_until_caught_up()
    append_text("in/b.csv", "shop,n\n123,007\n123,2\n")
    assert [row["shop"] for row in watcher.read_until_caught_up()] == ["007", "123", "123"]
    assert [rejection.where for rejection in watcher.rejected] == ["in/b.csv, line 2"]


def test_inferred_types_persist_after_file_is_deleted():
    append_text("in/a.csv", "shop,n\n007,1\n")
    (first := copy_source(CsvSource("in", watch=True))).setup(ReadContext(Path("state")))
    os.remove("in/a.csv")
    append_text("in/b.csv", "shop,n\n123,1\n")
    (second := copy_source(CsvSource("in", watch=True))).setup(
        context := ReadContext(Path("elsewhere"), saved=[first.save()])
    )
    assert second.open_file("in/b.csv", None, context).read(10).records.rows() == [("123", 1)]


def test_a_new_file_on_a_reused_inode_is_read_from_its_start(monkeypatch):
    """Inode reuse is not guaranteed, so simulate it: rename the file and change its inode generation."""
    append_text("in/mon.txt", "apple\n")
    monkeypatch.setattr("fcntl.ioctl", lambda *_: b"1")
    watcher = create_watcher()
    watcher.read_until_caught_up()
    os.rename("in/mon.txt", "in/tue.txt")
    append_text("in/tue.txt", "pear\n")
    monkeypatch.setattr("fcntl.ioctl", lambda *_: b"2")
    assert watcher.read_until_caught_up() == ["apple", "apple", "pear"]
