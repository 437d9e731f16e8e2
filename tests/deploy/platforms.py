"""Extracts the commands and environments from the files in deploy/, as each platform would run them."""

import json
import re
import shlex
import sys
from pathlib import Path

from support.cluster import ROOT

DEPLOY = ROOT / "deploy"
SECRET = "a secret for this test's cluster alone"
PROGRAM = str(Path(sys.executable).with_name("tidegate"))


def load_yaml_documents(path):
    import yaml

    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


def load_manifests(name):
    return load_yaml_documents(f"kubernetes/{name}")


def get_container_spec(role):
    name = {"jobmanager": "jobmanager.yaml", "taskmanager": "taskmanagers.yaml"}[role]
    return load_manifests(name)[-1]["spec"]["template"]["spec"]["containers"][0]


def get_compose_service(role):
    return load_yaml_documents("compose.yaml")[0]["services"][role]


def build_image_command(arguments, environment):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.M)[1])
    return [*entry, *arguments], dict(re.findall(r"^ENV (\w+)=(.*)", dockerfile, re.M)) | environment


def build_kubernetes_command(role, host):
    literals = load_manifests("kustomization.yaml")[0]["configMapGenerator"][0]["literals"]
    fields = {"status.podIP": host.address}
    container_environment = {
        variable["name"]: fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        for variable in get_container_spec(role).get("env", ())
    }
    arguments = [
        re.sub(r"\$\((\w+)\)", lambda match: container_environment[match[1]], argument)
        for argument in get_container_spec(role)["args"]
    ]
    return build_image_command(arguments, dict(literal.split("=", 1) for literal in literals) | container_environment)


def build_compose_command(role, host):
    return build_image_command(get_compose_service(role)["command"], get_compose_service(role)["environment"])


def build_systemd_command(role, host):
    unit = (DEPLOY / f"systemd/tidegate-{role}.service").read_text()
    unit = unit.replace("%H", host.name).replace("%S", "/var/lib")
    environment = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M))
    environment |= re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd/tidegate.env").read_text(), re.M)
    environment["CREDENTIALS_DIRECTORY"] = "/run/credentials"
    return shlex.split(re.search(r"^ExecStart=(.*)", unit, re.M)[1]), environment


def start_role(build_command, role, host, bucket=None, env=()):
    """Start `role` with the result of `build_command`, with absolute paths relocated under `host.disk`."""
    (program, *arguments), declared_environment = build_command(role, host)
    assert Path(program).name == "tidegate"
    environment = {
        name: f"{host.disk}{value}" if value.startswith("/") else value.replace("BUCKET", bucket.name if bucket else "")
        for name, value in declared_environment.items()
    }
    secret_path = environment.get("TIDEGATE_SECRET_FILE") or f"{environment['CREDENTIALS_DIRECTORY']}/tidegate-secret"
    (secret := host.translate_path(secret_path)).parent.mkdir(parents=True, exist_ok=True)
    if not secret.exists():
        secret.write_text(f"{SECRET}\n")
    return host.start_process(PROGRAM, *arguments, env=environment | {"TIDEGATE_SECRET": ""} | dict(env))
