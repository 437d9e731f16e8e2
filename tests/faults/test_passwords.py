"""A password that a job has as plain text reaches no stored file, by way of a step name, an error or a traceback."""

from contextlib import suppress

import pytest

import tidegate as tg

URL = "postgresql://user:hunter2@127.0.0.1:1/database"


class UrlSink(tg.Sink, tg.Writer):
    def describe(self):
        return f"UrlSink({URL})"

    def open(self, context):
        return self

    def write(self, records):
        pass


def raise_with_url(record):
    raise ValueError(f"Cannot connect to {URL}.")


def raise_at_literal(record):
    return int(record, password="hunter2")


@pytest.mark.parametrize("on_error", ["fail", "dead_letters"])
@pytest.mark.parametrize("function", [raise_with_url, raise_at_literal])
def test_password_is_masked_in_stored_files(home, function, on_error):
    job = tg.Job("leak", on_error=on_error)
    job.read([1]).map(function).write(UrlSink())
    with suppress(tg.JobFailed):
        job.run(inline=True)

    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"UrlSink(postgresql://user:***@127.0.0.1:1/database)" in stored
    assert function.__name__.encode() in stored
    assert b"hunter2" not in stored


def test_password_is_masked_in_the_refusal_of_a_rerun():
    job = tg.Job("leak")
    job.read([1]).write(UrlSink())
    job.run(inline=True)

    with pytest.raises(tg.TidegateError, match=r"to UrlSink\(postgresql://user:\*\*\*@.*write it again"):
        job.run(inline=True)
