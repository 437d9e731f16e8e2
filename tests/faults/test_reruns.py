"""Running a job again discards no checkpoint and repeats no output, unless a flag says so."""

import gzip
import sys
from dataclasses import make_dataclass
from types import ModuleType

import polars as pl
import pytest
from msgspec.structs import replace

import tidegate as tg
from tidegate.cluster.launch import LaunchOptions, current_launch_options
from tidegate.runtime.wire.messages import RestoreOptions
from tidegate.state.metadata_log import MetadataLog
from tidegate.state.migrations import migrate_document
from tidegate.state.storage import Storage


class AppendingSink(tg.Sink, tg.Writer):
    def __init__(self, path):
        self.path = path

    def open(self, context):
        return self

    def write(self, records):
        with self.path.open("a") as file:
            file.writelines(f"{record}\n" for record in tg.to_rows(records))


@pytest.fixture(autouse=True)
def use_temporary_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_HOME", str(tmp_path / "home"))


def copy_records(source, path, **options):
    job = tg.Job("copy")
    job.read(source).write(AppendingSink(path))
    job.run(inline=True, **options)
    return path.read_text().split()


def test_file_is_written_to_a_sink_once_and_new_input_needs_no_flag(tmp_path):
    monday, tuesday, output = (tmp_path / name for name in ("monday.txt", "tuesday.txt", "output"))
    monday.write_text("a\n")
    tuesday.write_text("b\n")
    copy_records(tg.TextSource(monday), output)
    copy_records(tg.TextSource(tuesday), output)

    for content in "a\n", "a\nappended\n":
        monday.write_text(content)
        with pytest.raises(tg.TidegateError, match=r"wrote .*monday\.txt to AppendingSink.*--fresh"):
            copy_records(tg.TextSource(monday), output)
    monday.write_text("c\n")

    assert copy_records(tg.TextSource(monday), output) == ["a", "b", "c"]
    assert copy_records(tg.TextSource(monday), tmp_path / "other") == ["c"]
    assert copy_records(tg.TextSource(monday), output, fresh=True) == ["a", "b", "c", "c"]


def write_gzip(path, values, level):
    path.write_bytes(gzip.compress("".join(f"{value}\n" for value in values).encode(), level, mtime=level))
    return tg.TextSource(path)


def write_parquet(path, values, level):
    pl.DataFrame({"value": values}).write_parquet(path, compression_level=level, row_group_size=10 * level)
    return tg.ParquetSource(path)


@pytest.mark.parametrize("write_file", [write_gzip, write_parquet])
@pytest.mark.parametrize("row_count", [3, 20_000])
def test_rewritten_file_is_compared_by_its_records(tmp_path, write_file, row_count):
    path, output = tmp_path / "input", tmp_path / "output"
    copy_records(write_file(path, range(row_count), 9), output)

    with pytest.raises(tg.TidegateError, match="would write it again"):
        copy_records(write_file(path, range(row_count + 5), 5), output)
    assert len(copy_records(write_file(path, [-1], 1), output)) == row_count + 1


def test_equal_list_is_refused(tmp_path):
    copy_records([1], tmp_path / "output")

    with pytest.raises(tg.TidegateError, match="would write it again"):
        copy_records([1], tmp_path / "output")
    assert copy_records([2], tmp_path / "output") == ["1", "2"]


def test_dead_letters_of_each_step_are_replayed_once(tmp_path):
    job, output = tg.Job("failing", on_error="dead_letters"), tmp_path / "output"
    for name in ("first", "second"):
        job.read([name]).map(int).name(name).print()
    job.run(inline=True)
    copy_records(tg.DeadLetterSource("failing", "first"), output)

    assert copy_records(tg.DeadLetterSource("failing", "second"), output) == ["first", "second"]
    for step in ("first", None):
        with pytest.raises(tg.TidegateError, match="would write it again"):
            copy_records(tg.DeadLetterSource("failing", step), output)


def test_finished_run_of_format_1_needs_a_flag_once(tmp_path):
    copy_records([1], output := tmp_path / "output")
    log = MetadataLog(Storage(tmp_path / "home/checkpoints/copy"))
    assert migrate_document({"plan": "plans/1"}, 1)["has_recorded_inputs"] is False
    log.append_entry(replace(log.read_latest(), has_recorded_inputs=False))

    with pytest.raises(tg.TidegateError, match=r"did not record its input.*--rewind"):
        copy_records([2], output)
    copy_records([2], output, fresh=True)
    assert copy_records([3], output) == ["1", "2", "3"]


class InterruptingSource(tg.Source, tg.Reader):
    """Reads one row, and fails once a checkpoint has it."""

    def open(self, split, position, context):
        self.has_read, self.is_saved = bool(position), False
        return self

    def read(self, limit):
        if self.is_saved:
            raise tg.DataError("Interrupted.")
        rows, self.has_read = [] if self.has_read else [{"user": 1, "shop": 2, "amount": 3}], True
        return tg.Chunk(rows)

    def position(self):
        return self.has_read

    def commit(self, position):
        self.is_saved = position


def build_job(add_steps):
    job = tg.Job("edited", checkpoint_every="10ms")
    for stream in add_steps(job.read(InterruptingSource())):
        stream.print()
    return job


def run_until_checkpoint(add_steps, **options):
    with pytest.raises(tg.JobFailed, match="Interrupted"):
        build_job(add_steps).run(inline=True, **options)


def run_dry(add_steps, capsys):
    capsys.readouterr()
    token = current_launch_options.set(LaunchOptions(restore_options=RestoreOptions(resume=True, dry_run=True)))
    try:
        build_job(add_steps).run(inline=True)
    except SystemExit:
        return capsys.readouterr().out
    except tg.TidegateError as error:
        return str(error)
    finally:
        current_launch_options.reset(token)


def test_edited_expression_needs_a_flag_even_without_output():
    def filter_above(threshold):
        return lambda rows: [rows.filter(tg.col("amount").round(threshold) > 100)]

    run_until_checkpoint(filter_above(1))
    run_until_checkpoint(filter_above(1))

    with pytest.raises(tg.TidegateError, match=r"--resume.*--fresh"):
        build_job(filter_above(2)).run(inline=True)


def test_other_script_of_the_same_name_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/first/job.py", raising=False)
    run_until_checkpoint(lambda rows: [rows])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/second/job.py")

    with pytest.raises(tg.TidegateError, match=r"another script, /first/job\.py"):
        build_job(lambda rows: [rows]).run(inline=True)


def test_key_expression_is_compared_by_value(capsys):
    def sum_by(expression):
        return lambda rows: [rows.key_by(expression).sum("amount").name("totals")]

    run_until_checkpoint(sum_by(tg.col("user").is_in([1, 2])))

    assert "kept      totals" in run_dry(sum_by(tg.col("user").is_in([2, 1])), capsys)
    assert "Its key has changed" in run_dry(sum_by(tg.col("user").is_in([1, 3])), capsys)


def test_aggregates_of_different_lambdas_do_not_share_state(capsys):
    def aggregate(**fields):
        aggregates = {name: tg.Sum(field) for name, field in fields.items()}
        return lambda rows: [rows.key_by("user").count_window(5).aggregate(**aggregates).name("totals")]

    run_until_checkpoint(aggregate(total=lambda row: row["amount"]))

    assert "kept      totals" in run_dry(aggregate(renamed=lambda row: row["amount"]), capsys)
    assert "kept      totals" in run_dry(aggregate(total=lambda row: abs(row["amount"])), capsys)
    added = aggregate(total=lambda row: row["amount"], other=lambda row: row["shop"])
    assert "adds 'other', which is null" in run_dry(added, capsys)


def test_reordered_steps_are_refused_until_they_are_named(capsys):
    def sum_above(*thresholds, names=None, prepare=lambda rows: rows):
        def add_steps(rows):
            rows = prepare(rows)
            sums = [rows.filter(tg.col("amount") > limit).key_by("user").sum("amount") for limit in thresholds]
            return [stream.name(name) for stream, name in zip(sums, names)] if names else sums

        return add_steps

    run_until_checkpoint(sum_above(0, 1))
    names = ["sum(amount) by user #2", "sum(amount) by user"]

    assert f"give it .name({names[0]!r})" in run_dry(sum_above(1, 0), capsys)
    assert "refused" in run_dry(sum_above(-1, 0, 1), capsys)
    assert "refused" not in run_dry(sum_above(1, 0, names=names), capsys)
    assert "refused" not in run_dry(sum_above(0, 2, 3, prepare=lambda rows: rows.map(dict)), capsys)


class StoreTotal(tg.ProcessFunction):
    def open(self):
        self.total = tg.ValueState()

    def process_element(self, record, ctx):
        self.total.update(sys.modules["models"].Total(record["amount"]))


class StoreBalance(StoreTotal):
    def open(self):
        self.balance = tg.ValueState()


def test_dry_run_reports_edits_to_declared_state_and_its_classes(capsys, monkeypatch):
    def store_with(function_class):
        return lambda rows: [rows.key_by("user").process(function_class()).name("totals")]

    monkeypatch.setitem(sys.modules, "models", models := ModuleType("models"))
    models.Total = make_dataclass("Total", ["amount"], module="models")
    run_until_checkpoint(store_with(StoreTotal))

    assert "no longer declares the state 'total'" in run_dry(store_with(StoreBalance), capsys)
    models.Total = make_dataclass("Total", ["amount", ("count", int, 0)], module="models")
    assert "migrated  totals: adds models.Total.count" in run_dry(store_with(StoreTotal), capsys)
    models.Total = make_dataclass("Total", ["amount", "count"], module="models")
    assert "Give the field 'count' a default" in run_dry(store_with(StoreTotal), capsys)
    del models.Total
    assert "which this job does not define" in run_dry(store_with(StoreTotal), capsys)
