"""Parametrizes each test with the recorded cases that its `cases` mark selects."""

import json
from functools import cache
from pathlib import Path

import pytest

DEFAULT_CASES_DIRECTORY = Path(__file__).parent / "cases"


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, metavar="DIR", help="run the conformance cases in DIR/*.jsonl")


def pytest_configure(config):
    config.addinivalue_line("markers", "cases(where): run the test for each recorded case that satisfies `where`")


@cache
def load_cases(directory):
    files = sorted(directory.glob("*.jsonl"))
    if not files:
        raise pytest.UsageError(f"There are no *.jsonl files in {directory}.")
    return [json.loads(line) for file in files for line in file.read_text().splitlines() if line.strip()]


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("cases"):
        cases = list(
            filter(
                mark.kwargs["where"], load_cases(metafunc.config.getoption("cases", None) or DEFAULT_CASES_DIRECTORY)
            )
        )
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", cases, ids=[case["id"] for case in cases])
        else:
            metafunc.parametrize("cases", [cases] if cases else [], ids=lambda _: "together")
