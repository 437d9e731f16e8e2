"""The installed package, and the order of its layers."""

import ast
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from support.cluster import ROOT, run_command, write_script

LAYERS = {
    "cli": 6,
    "api": 5,
    "planner": 4,
    "cluster": 3,
    "connectors": 2,
    "jobmanager": 2,
    "taskmanager": 2,
    "runtime": 1,
    "state": 0,
    "compiler": -1,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_import_only_lower_layers(layer):
    allowed = {layer, *(other for other in LAYERS if LAYERS[other] < LAYERS[layer])}
    imported = {
        (path.name, module)
        for path in (ROOT / layer).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in ([node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names])
        if module.startswith("tidegate.")
    }

    assert imported
    assert {(name, module) for name, module in imported if module.split(".")[1] not in allowed} == set()


JOB = """
    from dataclasses import dataclass

    import prices
    import runtime
    import state
    import tidegate as tg

    @dataclass(frozen=True)
    class Sale:
        shop: str
        cents: int

    job = tg.Job(parallelism=2)
    sales = job.read([Sale(state.SHOPS[n % 2], n) for n in range(10)])
    totals = sales.map(lambda sale: Sale(sale.shop, prices.with_tax(sale.cents))).key_by("shop").count_window(5)
    results = totals.reduce(lambda a, b: Sale(a.shop, runtime.add(a.cents, b.cents))).collect()
    assert set(results) == {Sale("north", 40), Sale("south", 50)}, results
    print(tg.__file__)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.sampled(2)
def test_installed_package_runs_job_with_modules_named_like_its_subpackages(tmp_path, origin):
    source, venv, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    for name in run_command(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT
    ).stdout.splitlines():
        if not name.startswith(("tests/", "docs/", "examples/")) and (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    run_command([sys.executable, "-m", "venv", "--without-pip", venv])
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    # The libraries come from the tests' environment. Its own .pth files, which name the checkout, are not read.
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = [venv / "bin/python", "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run_command([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source])
        [package] = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run_command(["git", *command], cwd=source)
        package = f"git+{source.as_uri()}"
    run_command([*pip, "install", *offline, "--ignore-installed", package])
    shutil.rmtree(source)
    work.mkdir()
    (work / "state.py").write_text('SHOPS = ["north", "south"]')
    (work / "runtime.py").write_text("def add(a, b): return a + b")
    (work / "prices.py").write_text("def with_tax(cents): return cents * 2")
    write_script(work / "job.py", JOB)
    options = {"cwd": work, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    tidegate = venv / "bin/tidegate"

    assert run_command([venv / "bin/python", "job.py"], **options).stdout.startswith(str(packages))
    assert (packages / "tidegate/py.typed").exists() and list((packages / "tidegate").rglob("*.html"))
    try:
        run_command([tidegate, "cluster", "start", "--workers", 2], **options | {"cwd": tmp_path})
        assert run_command([tidegate, "submit", "job.py"], **options).stdout.startswith(str(packages))
    finally:
        run_command([tidegate, "cluster", "stop"], **options)
