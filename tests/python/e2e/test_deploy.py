"""The files in deploy/, with the real command and stand-ins for the schedulers."""

import http.client
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import pytest
import yaml
from helpers import run, stillframe_command, write_program
from settings import COMMAND, ROOT

import stillframe

DEPLOY = ROOT / "deploy"


def manifest(name):
    """Its Service, and the pod that that leads to."""
    service, workload = yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
    return service, workload, workload["spec"]["template"]["spec"]


def mount_of_secret(pod):
    (volume,) = (volume for volume in pod["volumes"] if "secret" in volume)
    (mount,) = (m for m in pod["containers"][0]["volumeMounts"] if m["name"] == volume["name"])
    return mount["mountPath"], volume["secret"]["defaultMode"]


def option(arguments, name):
    return re.search(f"{name}[= ](\\S+)", " ".join(arguments))[1]


@contextmanager
def serving(arguments, root, keys, keys_mode, monkeypatch):
    """The server with those arguments, but on loopback, and with `root` for /."""
    path = root / keys.lstrip("/")
    path.parent.mkdir(parents=True)
    path.write_text(stillframe_command("keygen", "team1").stdout)
    path.chmod(keys_mode)
    monkeypatch.delenv("STILLFRAME_KEY", raising=False)
    monkeypatch.setenv("STILLFRAME_KEY_FILE", str(path))
    assert option(arguments, "--metrics").startswith("127.0.0.1:"), "they name tenants and runs"
    local = [re.sub(r"(0\.0\.0\.0|127\.0\.0\.1):\d+", "127.0.0.1:0", word) for word in arguments]
    assert [option(local, name) for name in ("--listen", "--metrics")] == ["127.0.0.1:0"] * 2
    local = [re.sub("(^|=)/", lambda found: f"{found[1]}{root}/", word) for word in local]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, *local, "--json"], **pipes) as server:
        try:
            addresses = json.loads(server.stdout.readline() or pytest.fail(server.stderr.read()))
            stillframe.save({"x": 1}, f"sf://{addresses['listen']}/run1")
            yield addresses
        finally:
            server.terminate()
        assert "chmod" not in server.communicate(timeout=60)[1]
        assert server.returncode == 0


def status_of(address, path):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    finally:
        connection.close()


def test_the_manifests_server_starts_stores_and_answers_its_probes(tmp_path, monkeypatch):
    service, workload, pod = manifest("server.yaml")
    (container,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert option(container["args"], "--listen") == f"0.0.0.0:{ports['store']}"
    assert pod["hostNetwork"], "or the kubelet's loopback is not the server's"
    directory, mode = mount_of_secret(pod)
    with serving(container["args"], tmp_path, f"{directory}/keys", mode, monkeypatch) as addresses:
        for probe in (container[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
            assert option(container["args"], "--metrics") == f"{probe['host']}:{probe['port']}"
            assert status_of(addresses["metrics"], probe["path"]) == 200
    claim = workload["spec"]["volumeClaimTemplates"][0]["metadata"]["name"]
    (kept,) = (m["mountPath"] for m in container["volumeMounts"] if m["name"] == claim)
    assert stillframe.load(f"{tmp_path}{kept}/team1/run1") == {"x": 1}


def test_the_units_server_starts_and_stores_where_it_may_write(tmp_path, monkeypatch):
    text = (DEPLOY / "stillframe.service").read_text().replace("\\\n", " ")
    unit = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    _, *arguments = shlex.split(unit["ExecStart"].replace("${CREDENTIALS_DIRECTORY}", "/secrets"))
    keys = "/secrets/" + unit["LoadCredential"].partition(":")[0]
    with serving(arguments, tmp_path, keys, 0o400, monkeypatch) as addresses:
        assert status_of(addresses["metrics"], "/healthz") == 200
    assert unit["RequiresMountsFor"] == unit["ReadWritePaths"]
    assert stillframe.load(f"{tmp_path}{unit['ReadWritePaths']}/team1/run1") == {"x": 1}


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Puts scripts on PATH, beside the real command. torchrun records how it was started."""

    def add(name, text):
        write_program(tmp_path / name, text)

    (tmp_path / "stillframe").symlink_to(os.path.abspath(COMMAND))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    add(
        "torchrun",
        f"""#!{sys.executable}
import json, os, signal, sys, time
with open("started", "w") as file:
    json.dump([sys.argv[1:], {{k: v for k, v in os.environ.items() if k[:4] == "PET_"}}], file)
if ending := os.environ.get("ENDING"):
    number = signal.Signals[ending]
    if number == signal.SIGUSR1:
        os.kill(os.getpid(), number)
        open("survived", "w").close()
    got = []
    signal.signal(number, lambda *_: got.append(number))
    os.kill(int(os.environ["BATCH_SHELL"]) if number == signal.SIGUSR1 else os.getppid(), number)
    while not got:
        time.sleep(0.01)
    sys.exit(128 + number)
sys.exit(int(os.environ.get("STATUS", 0)))
""",
    )
    return add


def torchruns_options(directory, monkeypatch):
    """As the real torchrun understands them."""
    from torch.distributed.run import parse_args

    arguments, environment = json.loads((directory / "started").read_text())
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return parse_args(arguments)


def test_the_manifests_job_finds_its_first_pod_its_key_and_its_server(tmp_path, tools, monkeypatch):
    service, job, pod = manifest("job.yaml")
    (container,) = pod["containers"]
    variables = {variable["name"]: variable.get("value", "1") for variable in container["env"]}
    run([re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], word) for word in container["command"]])
    options = torchruns_options(tmp_path, monkeypatch)
    assert int(options.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert options.node_rank == 1
    assert pod["subdomain"] == service["metadata"]["name"]
    assert options.master_addr == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert variables["STILLFRAME_KEY_FILE"] == f"{mount_of_secret(pod)[0]}/key"
    rules = job["spec"]["podFailurePolicy"]["rules"]
    ignored = [rule["onExitCodes"]["values"] for rule in rules if "onExitCodes" in rule]
    assert sorted(status for values in ignored for status in values) == [138, 143, 200]
    server = manifest("server.yaml")[0]["metadata"]["name"]
    assert options.training_script_args[0].startswith(f"sf://{server}/")


@pytest.mark.parametrize(
    ("ending", "status", "requeued"),
    [
        ("", 0, False),
        ("SIGUSR1", 138, True),
        ("SIGTERM", 143, False),
        ("", 200, True),
        ("", 3, False),
    ],
)
def test_the_batch_script_requeues_only_before_the_time_limit_or_for_a_lost_node(
    tmp_path, tools, monkeypatch, ending, status, requeued
):
    # For a node whose task was killed, srun gives 137, whatever the others gave.
    ending_of_srun = "; exit 137" if status == 200 else ""
    tools(
        "srun",
        '#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nSLURM_NODEID=1 "$@"' + ending_of_srun,
    )
    tools("scontrol", '#!/bin/sh\necho "$@" >> asked\n[ "$1" != show ] || printf "gpu1\\ngpu2\\n"')
    slurm = {"JOB_ID": "42", "JOB_NODELIST": "gpu[1-2]", "JOB_NUM_NODES": "2", "CPUS_ON_NODE": "2"}
    environment = os.environ | {f"SLURM_{name}": value for name, value in slurm.items()}
    awkward = "a b; $(touch x) '*"
    batch = ["sh", "-c", 'BATCH_SHELL=$$ exec bash "$@"', "sh", DEPLOY / "train.sbatch"]
    run(
        [*batch, "train.py", awkward],
        status,
        env=environment | {"ENDING": ending, "STATUS": str(status)},
    )
    assert ("requeue 42\n" in (tmp_path / "asked").read_text()) == requeued
    assert (tmp_path / "survived").exists() == (ending == "SIGUSR1")
    options = torchruns_options(tmp_path, monkeypatch)
    assert (options.nnodes, options.node_rank, options.master_addr) == ("2", 1, "gpu1")
    assert (options.training_script, options.training_script_args) == ("train.py", [awkward])


def test_the_image_is_built_with_the_makefiles_packages_and_the_tested_versions():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    packages = re.search(r"BUILD_PACKAGES :=((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())[1]
    assert set(packages.split()) <= set(dockerfile.split())
    wanted = re.search(r'ARG PACKAGES="(.*)"', dockerfile)[1]
    assert set(wanted.split()) <= set((ROOT / "requirements-dev.txt").read_text().split())
