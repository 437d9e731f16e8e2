"""Executes the tutorial pages: saves their files, runs their commands and compares the output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import ROOT, wait_until

FILE_PATTERN = r"Save this as\s+`(?P<name>[\w.]+)`.*?```python\n(?P<code>.*?)```"
COMMANDS_PATTERN = r"```sh\n(?P<commands>.*?)```\n(?:\n```text\n(?P<shown>.*?)```)?"


def run_commands(commands, expected_output, cwd_file):
    """Run `commands`, and change to their final working directory. In `expected_output`, `...` matches any text."""
    shell = ["bash", "-e", "-o", "pipefail", "-c", f"{commands}pwd > '{cwd_file}'"]
    expected = (
        re.escape(expected_output or "").replace("\\.\\.\\.\\\n", "...").replace(r"\.\.\.", "...").replace("...", ".*")
    )

    def run_and_match():
        result = subprocess.run(shell, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)
        print(f"$ {commands}{result.stdout}")
        assert result.returncode == 0
        return re.fullmatch(expected, result.stdout, re.DOTALL)

    # The job may not have reached the documented status yet, so `tidegate status` is retried.
    assert wait_until(run_and_match, expected_output) if commands.startswith("tidegate status") else run_and_match()
    os.chdir(cwd_file.read_text().strip())


@pytest.mark.usefixtures("cluster")  # The fixture stops a cluster that a failed test leaves running.
@pytest.mark.parametrize("page", ["tutorial.md", "observability.md"])
def test_commands_print_documented_output(page, tmp_path, monkeypatch):
    (clone := tmp_path / "clone").mkdir()
    (clone / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(clone)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    steps = list(re.finditer(f"{FILE_PATTERN}|{COMMANDS_PATTERN}", (ROOT / "docs" / page).read_text(), re.DOTALL))

    assert any(step["shown"] for step in steps)
    for step in steps:
        if step["name"]:
            Path(step["name"]).write_text(step["code"])
        elif "pip install" not in step["commands"]:  # The test environment already has the package.
            run_commands(step["commands"], step["shown"], tmp_path / "cwd")
