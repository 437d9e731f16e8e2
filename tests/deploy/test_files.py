"""Checks of deploy/ that need no container engine. test_hosts.py runs its commands."""

import re
import shutil
import tomllib

import pytest

from deploy.conftest import require_modules
from deploy.platforms import DEPLOY, PROGRAM, load_manifests
from support.cluster import ROOT, run_command
from support.services import require_dependency


def test_the_kubernetes_manifests_are_valid():
    require_modules("kubernetes_validate")
    import kubernetes_validate

    names = load_manifests("kustomization.yaml")[0]["resources"]
    assert {*names, "kustomization.yaml"} == {path.name for path in (DEPLOY / "kubernetes").iterdir()}
    service, *deployments = (manifest for name in names for manifest in load_manifests(name))
    for manifest in (service, *deployments):
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    selected = [
        deployment["spec"]["template"]["metadata"]["labels"] == service["spec"]["selector"]
        for deployment in deployments
    ]
    assert selected == [True, False]


@pytest.mark.parametrize("role", ["jobmanager", "taskmanager"])
def test_the_systemd_units_are_valid(role, tmp_path):
    require_dependency(shutil.which("systemd-analyze"), "systemd is not installed")
    unit = tmp_path / f"tidegate-{role}.service"
    unit.write_text((DEPLOY / "systemd" / unit.name).read_text().replace("/opt/tidegate/bin/tidegate", PROGRAM))
    assert unit.name not in run_command(["systemd-analyze", "verify", unit]).stderr


def test_image_includes_every_package_directory_and_is_not_run_as_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    included = set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M))
    assert {path.split("/")[0] for path in project["tool"]["setuptools"]["package-dir"].values()} <= included
    assert set(re.search(r"/source\[(.*)\]", dockerfile)[1].split(",")) <= set(
        project["project"]["optional-dependencies"]
    )
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-slim" in dockerfile
    assert int(re.search(r"^USER (\d+)", dockerfile, re.M)[1]) > 0
