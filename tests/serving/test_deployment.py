"""The container's files, as far as they can be checked without an engine or a cluster."""

import argparse
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from unspool.cli.serving import add_commands
from unspool.serving.backlog import PENDING
from unspool.serving.local_http import ask_server

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "")
MANIFESTS = [
    item for path in sorted(ROOT.glob("docker/kubernetes/*.yaml")) for item in yaml.safe_load_all(path.read_text())
]
(DEPLOYMENT,) = [item for item in MANIFESTS if item["kind"] == "Deployment"]
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
SERVICE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["unspool"]
PINS = dict(re.findall(r"^([\w-]+)==(.*)", (ROOT / "docker" / "constraints.txt").read_text(), re.MULTILINE))


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


def container_options(arguments):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    _, program, *fixed = json.loads(*instruction("ENTRYPOINT"))
    assert program == "unspool"
    return parser.parse_args(fixed + arguments)


def test_the_image_is_pinned_unprivileged_and_uses_its_own_backends():
    assert re.fullmatch(r"nvcr\.io/nvidia/tritonserver:\d\d\.\d\d-py3", *instruction("FROM"))
    assert int(*instruction("USER")) == POD["spec"]["securityContext"]["runAsUser"] != 0
    (install,) = [line for line in instruction("RUN") if "pip install" in line]
    assert PINS["numpy"].startswith("1.")
    assert not re.search(r"dali|pytriton|\[(server|gpu)", install)
    assert [name for name in PINS if re.search("dali|tensorrt", name)] == ["tensorrt-cu13-bindings"]
    assert container_options([]).tritonserver == Path("/opt/tritonserver/bin/tritonserver")
    sent = (ROOT / "docker" / "Dockerfile.dockerignore").read_text().split()
    for source in (source for line in instruction("COPY") for source in line.split()[:-1]):
        assert (ROOT / source).exists()
        assert f"!{source}" in sent


def test_everything_that_the_image_installs_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (install,) = [line.partition("&&")[0] for line in instruction("RUN") if "pip install" in line]
    options, _, others = install.partition('"/src[runtime]"')
    assert "--constraint /src/constraints.txt" in options
    wanted = [*project["dependencies"], *project["optional-dependencies"]["runtime"], *others.split()]
    for requirement in map(Requirement, wanted):
        assert PINS[requirement.name.lower()] in requirement.specifier


def test_compose_serves_the_user_s_models():
    (folder,) = container_options([]).extra_models
    assert [volume for volume in SERVICE["volumes"] if volume.endswith(f":{folder}:ro")]


def test_compose_publishes_on_loopback():
    assert [port.rpartition("}")[0] for port in SERVICE["ports"]] == ["${UNSPOOL_BIND:-127.0.0.1"] * 3


def test_the_image_has_the_package_s_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert SERVICE["image"] == CONTAINER["image"] == f"unspool:{version}"


def test_docker_compose_accepts_the_file():
    commands = [
        command
        for command in (["docker-compose"], ["docker", "compose"])
        if shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode
    ]
    if not commands:
        pytest.skip("needs docker-compose on PATH")
    environment = {name: value for name, value in os.environ.items() if name != "UNSPOOL_BIND"}
    run = subprocess.run([*commands[0], "config", "--format=json"], cwd=ROOT, env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr
    assert [port["host_ip"] for port in json.loads(run.stdout)["services"]["unspool"]["ports"]] == ["127.0.0.1"] * 3


def test_the_manifests_fit_kubernetes_schemas():
    schemas = pytest.importorskip("kubernetes_validate")
    for item in MANIFESTS:
        schemas.validate(item, schemas.utils.latest_version(), strict=True)
    with pytest.raises(schemas.ValidationError):
        schemas.validate(
            DEPLOYMENT | {"spec": DEPLOYMENT["spec"] | {"replica": 2}}, schemas.utils.latest_version(), strict=True
        )


def test_the_manifests_agree_with_the_server():
    options = container_options(CONTAINER["args"])
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert ports == {"http": options.http_port, "grpc": options.grpc_port, "metrics": options.metrics_port}
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(options.metrics_port)
    assert options.drain_seconds + 10 < POD["spec"]["terminationGracePeriodSeconds"]
    assert "/dev/shm" in [mount["mountPath"] for mount in CONTAINER["volumeMounts"]]
    for service in (item["spec"] for item in MANIFESTS if item["kind"] == "Service"):
        assert service["selector"].items() <= POD["metadata"]["labels"].items()
        assert all(ports[port["targetPort"]] == port["port"] for port in service["ports"])


def test_the_probes_and_the_metrics_answer(server):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert ask_server(f"127.0.0.1:{server.ports[1]}", CONTAINER[probe]["httpGet"]["path"]) is not None
    metrics = ask_server(f"127.0.0.1:{server.ports[2]}", POD["metadata"]["annotations"]["prometheus.io/path"])
    assert "decompress" in dict(PENDING.findall(metrics))
