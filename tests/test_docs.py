"""Runs the Python examples of the README and the manual, and checks their links."""

import re

import pytest

from support.cluster import ROOT, run_python

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
# An example that needs a service names the test that runs it. Output, if shown, follows directly.
EXAMPLE = re.compile(r"(?:<!-- run by (\S+) -->\n+)?```python\n(.*?)```\n(?:\n?```text\n(.*?)```)?", re.DOTALL)


def get_page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    ("page", "runner", "code", "output"),
    [
        pytest.param(page, *match.groups(), id=f"{get_page_name(page)}-{number}")
        for page in PAGES
        for number, match in enumerate(EXAMPLE.finditer(page.read_text()), 1)
    ],
)
def test_example_prints_documented_output(tmp_path, page, runner, code, output):
    if runner:
        assert page.name in (ROOT / runner).read_text()
        return
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "example.py").write_text(code)

    stdout = run_python("example.py", cwd=tmp_path).stdout

    if output is not None:
        assert sorted(stdout.splitlines()) == sorted(output.splitlines())


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")

    assert broken_links == []
