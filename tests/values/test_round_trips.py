"""Random values of every type pass through a source, a Python step, a shuffle, a checkpoint and a sink unchanged."""

import random
from decimal import Decimal

import pytest

import tidegate as tg
from support.values import COLUMNS, SEEDS, TYPES, buffer_records, create_job, generate_records, list_differences
from tidegate.runtime.rows import to_typed_frame
from tidegate.runtime.values.declared import DeclaredTypes
from tidegate.testing import Harness

FILE_FORMATS = {
    "csv": (tg.CsvSink, lambda path: tg.CsvSource(path, types=TYPES)),
    "json": (tg.JsonSink, lambda path: tg.JsonSource(path, types=TYPES)),
    "parquet": (tg.ParquetSink, tg.ParquetSource),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_values_survive_files(tmp_path, file_format, seed):
    """The first sink gets Python objects. The second gets frames, or objects that were read from frames."""
    generator, (sink_type, create_source) = random.Random(f"{file_format} {seed}"), FILE_FORMATS[file_format]
    records = source = generate_records(generator, COLUMNS)
    for output_directory in tmp_path / "first", tmp_path / "second":
        stream = (job := create_job(generator)).read(source, time="id")
        is_columnar = source is not records and generator.random() < 0.5
        (stream.key_by("id").distinct() if is_columnar else buffer_records(stream)).write(sink_type(output_directory))
        job.run(inline=True)
        source = create_source(output_directory)
        assert list_differences(records, create_job(generator).read(source).collect(inline=True)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_values_survive_a_table_source_and_column_steps(seed):
    generator = random.Random(seed)
    records = generate_records(generator, COLUMNS)
    stream = create_job(generator).read(to_typed_frame(records, DeclaredTypes(TYPES).get_dtype), time="id")
    assert list_differences(records, buffer_records(stream).select(*TYPES).collect(inline=True)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_values_survive_a_checkpoint(seed):
    records = generate_records(random.Random(seed), COLUMNS)
    harness = Harness()
    source = harness.input(time="id", max_delay="1h")
    output = harness.output(buffer_records(source))
    source.send(*records)
    harness.restart()
    harness.end()
    assert list_differences(records, output.take()) == []


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_a_value_that_a_sink_cannot_write_is_named(tmp_path, file_format):
    job = tg.Job()
    job.read([{"amount": Decimal(1)}, {"amount": 1j}]).write(FILE_FORMATS[file_format][0](tmp_path / "output"))
    with pytest.raises(tg.JobFailed, match=r"(?s)Step .*1j.*'amount'"):
        job.run(inline=True)
