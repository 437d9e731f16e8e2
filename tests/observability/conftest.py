import shutil
from importlib.util import find_spec

import pytest

from support.cluster import write_script
from support.services import require_dependency

# An unbounded source whose splits each emit their records once, and then return empty chunks.
PRELUDE = """\
import os, sys, time
import tidegate as tg

class Live(tg.Source):
    bounded = False
    def __init__(self, **partitions):
        self.partitions = partitions
    def splits(self):
        return list(self.partitions)
    def open(self, split, position, context):
        return PartitionReader(self.partitions[split], position or 0)

class PartitionReader(tg.Reader):
    def __init__(self, records, offset):
        self.records, self.offset = records, offset
    def read(self, limit):
        records = list(self.records[self.offset : self.offset + limit])
        self.offset += len(records)
        return tg.Chunk(records)
    def position(self):
        return self.offset

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.05)
"""


@pytest.fixture
def page():
    require_dependency(chromium := shutil.which("chromium"), "Chromium is not on PATH.")
    require_dependency(find_spec("playwright"), "Playwright is not installed: run `make services`")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    flags = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{flag}" for flag in flags])
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@pytest.fixture
def write_job_script(tmp_path, monkeypatch):
    """Return a function that writes PRELUDE and a job's source code to a script in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write_with_prelude(source, name="job.py"):
        path = write_script(tmp_path / name, source)
        path.write_text(PRELUDE + path.read_text())
        return path

    return write_with_prelude
