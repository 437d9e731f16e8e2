"""Checkpoints, savepoints and files on S3, with moto as the server."""

import gzip
import io
import os
import random
import signal

import polars as pl
import pytest

import tidegate as tg
from support.cluster import TIDEGATE, read_csvs, run_in_background, run_tidegate, wait_for_job, wait_until, write_script
from tidegate.runtime.errors import TidegateError
from tidegate.state import s3_client
from tidegate.state.manifest import Manifest
from tidegate.state.segments import Segment, SubtaskState
from tidegate.state.snapshots import SnapshotStore
from tidegate.state.storage_factory import open_storage

LARGE, SMALL = (random.Random(size).randbytes(size) for size in (500_000, 100))
TABLE = pl.select(n=pl.int_range(300)).with_columns(word=pl.format("é, {}", pl.col("n") % 7))
COUNT_JOB = """
    import sys
    import tidegate as tg

    job = tg.Job("counts", parallelism=2, checkpoint_every="300ms")
    ones = job.read(tg.CsvSource(sys.argv[1], watch=True)).map(lambda row: {"key": row.n % 7, "count": 1})
    ones.key_by("key").sum("count").write(tg.CsvSink(sys.argv[2]))
    job.run()
"""


@pytest.fixture
def transferred(monkeypatch):
    """The names of the large files that this process has uploaded and downloaded."""
    transfers, write, download = [], s3_client.write_object, s3_client.download_object
    record_transfer = lambda direction, url: transfers.append((direction, url.rpartition("/")[2]))  # noqa: E731
    monkeypatch.setattr(
        s3_client, "write_object", lambda url, content: record_transfer("up", url) or write(url, content)
    )
    monkeypatch.setattr(
        s3_client,
        "download_object",
        lambda remote_object, path: record_transfer("down", remote_object.url) or download(remote_object, path),
    )
    return transfers


def write_checkpoint(snapshots, name, segments):
    snapshots.confirm_checkpoint(
        snapshot := snapshots.write_snapshot(f"state/{name}", [("step", SubtaskState(0, segments))])
    )
    return Manifest(1, "run", 1, 1, steps={}, parts=snapshot.subtask_manifests, files=snapshot.files, counters={})


def restore_values(url, manifest):
    saved = SnapshotStore(open_storage(url), 0, 1, manifest).get_restored_state("step", keyed=True)
    return [segment.load_value() for segment in saved.iter_segments("cells")]


def test_only_new_snapshot_files_are_uploaded(bucket, transferred):
    snapshots, old = SnapshotStore(open_storage(bucket.url), 0, 1, None), Segment.from_value("cells", LARGE)

    write_checkpoint(snapshots, "first", [old])
    write_checkpoint(snapshots, "unchanged", [old])
    manifest = write_checkpoint(snapshots, "grown", [old, Segment.from_value("cells", SMALL)])

    assert transferred == [("up", "first"), ("up", "grown")]
    assert len(bucket.get_object("state/grown")) < len(LARGE) / 4
    assert restore_values(bucket.url, manifest) == [LARGE, SMALL]


@pytest.mark.parametrize("copy", ["intact", "corrupt", "on another host"])
def test_restore_downloads_only_files_without_valid_local_copy(copy, bucket, transferred, home, tmp_path, monkeypatch):
    manifest = write_checkpoint(
        SnapshotStore(open_storage(bucket.url), 0, 1, None), "file", [Segment.from_value("cells", LARGE)]
    )
    [local] = home.glob("copies/*/*")
    if copy == "corrupt":
        local.write_bytes(local.read_bytes()[::-1])
    if copy == "on another host":
        monkeypatch.setenv("TIDEGATE_HOME", str(tmp_path))
    transferred.clear()

    assert restore_values(bucket.url, manifest) == restore_values(bucket.url, manifest) == [LARGE]
    assert transferred == [("down", "file")] * (copy != "intact")


def test_job_recovers_from_kill_and_savepoint_restores_on_another_host(bucket, cluster, tmp_path, monkeypatch):
    def write_input_file(file_index):
        bucket.put_object(
            f"in/{file_index}.csv", "n\n" + "".join(f"{n}\n" for n in range(file_index * 70, (file_index + 1) * 70))
        )

    def wait_for_output(count):
        return wait_for_job("counts", lambda job: job.state == "running" and job.records_written == count)

    script, saved = write_script(tmp_path / "counts.py", COUNT_JOB), f"{bucket.url}/saved"
    write_input_file(0)
    cluster.start(2, "--storage", f"{bucket.url}/cluster")
    run_tidegate("submit", "--detach", script, f"{bucket.url}/in", tmp_path / "out")
    wait_until(lambda: len(read_csvs(tmp_path / "out")) == 70, "the first output")
    os.kill(wait_for_output(70).workers[0].pid, signal.SIGKILL)
    write_input_file(1)
    assert wait_for_job("counts", lambda job: job.restarts and job.state == "running").restored_from
    wait_for_output(140)
    assert run_tidegate("stop", "counts", saved).stdout.strip() == saved
    run_tidegate("cluster", "stop")

    for key in bucket.list_keys("cluster/"):
        bucket.delete_object(key)
    monkeypatch.setenv("TIDEGATE_HOME", str(tmp_path / "elsewhere"))
    write_input_file(2)
    resumed = [*TIDEGATE, "run", "--parallelism=1", "--from", saved, script, f"{bucket.url}/in", tmp_path / "out"]
    with run_in_background(resumed) as job:
        wait_until(lambda: job.poll() is not None or len(read_csvs(tmp_path / "out")) >= 210, "the last output")
        assert job.poll() is None, job.stderr.read()
        run_tidegate("stop", "--drain", "counts")
        assert job.wait() == 0, job.stderr.read()

    assert sorted(read_csvs(tmp_path / "out")) == [(key, count) for key in range(7) for count in range(1, 31)]


def encode_table(write, table):
    write(table, file := io.BytesIO())
    return file.getvalue()


def collect_records(source):
    return tg.Job().read(source).collect(inline=True)


def write_records(records, sink, **options):
    job = tg.Job("copy", parallelism=2)
    job.read(records).write(sink)
    job.run(inline=True, **options)


@pytest.mark.parametrize(
    ("source", "encode"),
    [
        (tg.CsvSource, lambda table: encode_table(pl.DataFrame.write_csv, table)),
        (tg.CsvSource, lambda table: gzip.compress(encode_table(pl.DataFrame.write_csv, table))),
        (tg.JsonSource, lambda table: encode_table(pl.DataFrame.write_ndjson, table)),
        (tg.ParquetSource, lambda table: encode_table(pl.DataFrame.write_parquet, table)),
    ],
    ids=["csv", "gzip", "json", "parquet"],
)
def test_source_reads_object_glob_or_prefix(source, encode, bucket):
    for number, name in enumerate(["in/a-1", "in/a-2", "in/below/b"]):
        bucket.put_object(name, encode(TABLE[number * 100 : (number + 1) * 100]))
    for name in ("in/_hidden", "input"):
        bucket.put_object(name, encode(TABLE))

    for path, count in ("in/a-1", 100), ("in/a-*", 200), ("in", 300):
        assert sorted(map(tuple, collect_records(source(f"{bucket.url}/{path}")))) == TABLE[:count].rows()


def test_text_is_read_across_blocks_and_written_back(bucket):
    lines = [f"{n:06} é {'x' * 100}" for n in range(30_000)]  # Over three blocks.
    bucket.put_object("in.txt", "\n".join(lines))

    write_records(tg.TextSource(f"{bucket.url}/in.txt"), tg.TextSink(f"{bucket.url}/out"))

    assert sorted(b"".join(map(bucket.get_object, bucket.list_keys("out/part-"))).decode().splitlines()) == lines


@pytest.mark.parametrize(
    ("sink", "options", "read"),
    [
        (tg.CsvSink, {}, pl.read_csv),
        (tg.CsvSink, {"compression": "gzip"}, lambda file: pl.read_csv(gzip.decompress(file.read()))),
        (tg.JsonSink, {}, pl.read_ndjson),
        (tg.ParquetSink, {}, pl.read_parquet),
    ],
    ids=["csv", "gzip", "json", "parquet"],
)
def test_sink_writes_part_files_and_success_marker(sink, options, read, bucket):
    write_records(TABLE, sink(f"{bucket.url}/out", **options))

    assert bucket.read_rows("out/", read) == TABLE.rows()
    assert [key for key in bucket.list_keys("") if not key.startswith("out/part-")] == ["out/_SUCCESS"]


def test_partitioned_parquet_reads_back(bucket):
    write_records(TABLE, tg.ParquetSink(f"{bucket.url}/out", partition_by="word"))

    assert sorted((row.n, row.word) for row in collect_records(tg.ParquetSource(f"{bucket.url}/out"))) == TABLE.rows()


def test_output_of_earlier_run_is_replaced_only_with_fresh(bucket):
    write_records(TABLE, sink := tg.CsvSink(f"{bucket.url}/out"))

    with pytest.raises(TidegateError, match="--fresh"):
        write_records(TABLE[:5], sink)
    assert bucket.read_rows("out/") == TABLE.rows()
    write_records(TABLE[:5], sink, fresh=True)
    assert bucket.read_rows("out/") == TABLE[:5].rows()


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("{}/nothing", "No object matches"),
        ("{}-not/in", "There is no bucket"),
        ("{}//in", "Write it as s3://BUCKET/PREFIX"),
        ("s3://key:secret@bucket/in", "must not contain credentials"),
    ],
)
def test_invalid_url_is_rejected_with_hint(url, error, bucket):
    with pytest.raises(TidegateError, match=error):
        tg.Job().read(tg.CsvSource(url.format(bucket.url)))


def test_published_parquet_objects_are_widened(bucket):
    context = tg.WriteContext("job", "step", "run", 1, 0, 1, restored=False, fresh=False, clock=float)
    writer = tg.ParquetSink(f"{bucket.url}/out").open(context)
    for value in 1, 1.5:
        writer.write([{"n": value}])
        writer.commit(writer.prepare(1, close=True))

    frames = [pl.read_parquet(s3_client.read_object(stat.url)) for stat in s3_client.list_objects(f"{bucket.url}/out")]
    assert pl.concat(frames)["n"].to_list() == [1.0, 1.5]
