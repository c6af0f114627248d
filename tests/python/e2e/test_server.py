"""A real server process, used as its users would."""

import json
import logging
import os
import pwd
import re
import shutil
import subprocess

import pytest
import torch
from helpers import (
    Job,
    assert_same,
    copy_of,
    end_lease,
    flip_bit,
    python_command,
    steps_in,
    stillframe_command,
    stored_file,
)
from serving import ALICE, BOB

import stillframe
from stillframe import Checkpointer

MIB = 2**20


def test_a_run_resumes_bit_for_bit_and_says_how_it_goes(serve, caplog):
    caplog.set_level(logging.INFO, "stillframe")
    url, job = serve(keys=[ALICE], key=ALICE).url("team/run 1"), Job(width=512)
    with Checkpointer(url, job.state, every=2, keep=2) as ckpt:
        assert ckpt.restore() == 0
        for step in range(1, 8):
            job.train()
            ckpt.step(step)
    assert steps_in(url) == [6, 7]
    assert ckpt.stats()["transport"] == "tcp"
    assert ckpt.stats()["route"].startswith("TCP, because the server has no RDMA")
    assert ckpt.stats()["route"].endswith("The payload is encrypted")
    assert ckpt.stats()["route"] in caplog.text

    resumed = Job(seed=1, width=512)
    assert Checkpointer(url + "/", resumed.state).restore(6) == 6
    assert_same(copy_of(resumed.train().state), copy_of(job.state))


def test_a_later_job_takes_over_and_a_new_checkpointer_closes_the_old(serve):
    server = serve()
    url, state = server.url(), {"weights": torch.ones(4)}
    first = Checkpointer(url, state)
    first.save(1).wait()
    end_lease(server.drive / "default/run")
    other = Checkpointer(url.replace("127.0.0.1", "localhost"), state)
    other.save(other.restore() + 1).wait()
    with pytest.raises(stillframe.SupersededError):
        first.save(3).wait()
    Checkpointer(url + "/", state)
    with pytest.raises(stillframe.UsageError, match="is closed"):
        first.save(4)


def test_every_command_works_on_a_server_whose_runs_are_plain_directories(serve, location):
    server, tensors = serve(), {step: torch.randn(5 * MIB) for step in (1, 2, 3)}
    for step, tensor in tensors.items():
        stillframe.save(tensor, location, step)
    stillframe_command("cp", location, server.url("a"))
    stillframe_command("cp", server.url("a"), server.url("b"))
    stillframe_command("prune", server.url("b"), "--keep", "2")
    rows = json.loads(stillframe_command("ls", "--json", server.url("b")).stdout)
    assert [row["step"] for row in rows] == [2, 3]
    assert "float32" in stillframe_command("show", server.url("b")).stdout
    stillframe_command("verify", server.url("b"))

    flip_bit(stored_file(server.drive / "default/b", 3, "data"), 8 * 9 * MIB)
    assert "step 3: damaged" in stillframe_command("verify", server.url("b"), status=1).stdout
    assert_same(stillframe.load(server.url("b")), tensors[2])
    assert_same(stillframe.load(server.drive / "default/a"), tensors[3])


def test_tenants_keys_and_quotas(serve, monkeypatch):
    reader = "alice:" + "c3" * 16
    server = serve(keys=[ALICE, f"{reader} read-only", f"{BOB} quota=10M"], key=ALICE)
    state = {"weights": torch.ones(MIB)}
    stillframe.save(state, server.url(), 1)

    monkeypatch.setenv("STILLFRAME_KEY", reader)
    ckpt = Checkpointer(server.url(), state)
    assert ckpt.restore() == 1
    assert "may only read" in stillframe_command("doctor", server.url()).stdout
    with pytest.raises(stillframe.DeniedError, match="may only read"):
        ckpt.save(2).wait()

    monkeypatch.setenv("STILLFRAME_KEY", BOB)
    with pytest.raises(stillframe.NotFoundError, match='tenant bob has no run "run"'):
        stillframe.load(server.url())
    with Checkpointer(server.url(), state, keep=1) as ckpt:
        for step in range(1, 6):
            ckpt.save(step).wait()
        state["more"] = torch.ones(2 * MIB)
        with pytest.raises(stillframe.Error, match=r"quota of 10.5 MB.*Step 5 is intact"):
            ckpt.save(6).wait()

    for key, words in (
        (BOB.replace("bob", "alice"), "does not know this key"),
        ("", "needs a key"),
    ):
        monkeypatch.setenv("STILLFRAME_KEY", key)
        with pytest.raises(stillframe.DeniedError, match=words):
            Checkpointer(server.url(), state)


@pytest.mark.parametrize("dress", ["{}", "\ufeff{}\r\n", "# keys\r\r\t{} # ours\r", "\n {} \n\n"])
def test_a_key_file_is_read_however_it_was_saved(serve, tmp_path, monkeypatch, dress):
    line = stillframe_command("keygen", "carol").stdout.strip()
    assert re.fullmatch("carol [0-9a-f]{64}", line)
    path = tmp_path / "carol's keys"
    path.write_bytes(dress.format(line).encode())
    server = serve("--keys", path)
    path.write_bytes(
        dress.format(line.replace(" ", ":").upper().replace("CAROL", "carol")).encode()
    )
    monkeypatch.setenv("STILLFRAME_KEY_FILE", str(path))
    stillframe.save([1], server.url())
    assert steps_in(server.drive / "carol/run") == [0]


@pytest.mark.parametrize("dress", ["{}", "{}\r", " \t{} \r\n"], ids=range(3))
def test_a_setting_means_the_same_with_a_tilde_blanks_or_a_cr(serve, tmp_path, monkeypatch, dress):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team.key").write_text(ALICE)
    server = serve(f"--keys={dress.format('~/team.key')}", drive=dress.format("~/store"))
    settings = {
        "KEY": "",
        "KEY_FILE": "~/team.key",
        "TRANSPORT": "tcp",
        "TIMEOUT": "5m",
        "STREAMS": "2",
        "TRAFFIC_CLASS": "",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"STILLFRAME_{name}", dress.format(value))
    stillframe.save([1], server.url())
    assert steps_in(tmp_path / "store/alice/run") == [0]

    monkeypatch.setenv("STILLFRAME_RDMA_MODULE", dress.format("~/nic.so"))
    assert f"({tmp_path}/nic.so: " in stillframe_command("doctor").stdout


def test_a_home_is_found_by_its_users_name_and_without_the_variable(serve, monkeypatch):
    user, url = pwd.getpwuid(os.geteuid()), serve().url()
    monkeypatch.delenv("HOME", raising=False)
    for start in ("~", f"~{user.pw_name}"):
        monkeypatch.setenv("STILLFRAME_KEY_FILE", f"{start}/absent.key")
        with pytest.raises(stillframe.Error, match=f"keys in {user.pw_dir}/absent.key"):
            stillframe.load(url)


SECRET = "5e" * 16


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no key"),
        (f"# c\n{SECRET}", "line 2: it has one word"),
        (f"a {SECRET}x", "hexadecimal"),
        ("a 00ff", "32 to 256"),
        (f"../a {SECRET}", "name is not valid"),
        (f"a {SECRET} {SECRET}", "not known"),
        (f"a {SECRET}\na {SECRET}", "stands above"),
        (f"a {SECRET} quota=1G\na {SECRET}00 quota=2G", "another quota"),
        ("a\0 \0", "it has a zero byte"),
    ],
    ids=range(9),
)
def test_a_bad_keys_file_is_refused_without_showing_a_key(tmp_path, text, words):
    (tmp_path / "keys").write_text(text)
    options = ["--drive", tmp_path / "drive", "--keys", tmp_path / "keys"]
    message = stillframe_command("serve", *options, status=1).stderr
    assert words in message and SECRET not in message


def test_a_server_refuses_what_it_cannot_do_safely(serve, tmp_path):
    def refusal(*options, status=1):
        drive = ["--drive", tmp_path / "other"]
        return stillframe_command("serve", *drive, *options, status=status).stderr

    server = serve()
    assert "loopback only" in refusal("--listen", "0.0.0.0:0")
    assert "loopback only" in refusal("--metrics", "0.0.0.0:0")
    assert "in use" in refusal("--listen", server.addresses["listen"])
    assert "16M or more" in refusal("--pool", "1M")
    assert "smaller --pool" in refusal("--pool", "9P")
    assert "named twice" in refusal("--drive", tmp_path / "other")
    assert "too few for 2 copies" in refusal("--copies", "2")
    assert "another server" in refusal("--drive", server.url())
    assert "--drive DIR" in stillframe_command("serve", status=2).stderr
    assert "another server" in stillframe_command("serve", "--drive", server.drive, status=1).stderr


@pytest.mark.parametrize(
    ("run", "variable", "words"),
    [
        ("", None, "name is missing"),
        ("../x", None, '".."'),
        ("x" * 256, None, "longer than"),
        ("run", ("TRANSPORT", "udp"), "rdma, tcp or auto"),
        ("run", ("TRANSPORT", "rdma"), "the server has no RDMA"),
        ("run", ("TIMEOUT", "soon"), "STILLFRAME_TIMEOUT"),
        ("run", ("KEY", SECRET), "TENANT:HEX-KEY"),
        ("run", ("KEY_FILE", "absent"), "absent"),
        ("run", ("KEY_FILE", "~no such/key"), "no such user"),
        ("run", ("KEY", ALICE), "set no key"),
    ],
    ids=range(10),
)
def test_a_bad_address_or_setting_is_refused_by_name(serve, monkeypatch, run, variable, words):
    server = serve()
    if variable:
        monkeypatch.setenv(f"STILLFRAME_{variable[0]}", variable[1])
    with pytest.raises(stillframe.Error, match=re.escape(words)) as refusal:
        Checkpointer(server.url(run), {})
    assert SECRET not in str(refusal.value)


def test_metrics_are_valid_and_keep_a_runs_name_as_text(serve):
    from prometheus_client.parser import text_string_to_metric_families

    server, run = serve(), '.a/"b"\\%2F é {x="1"} 7'
    stillframe.save(torch.ones(MIB), server.url(run))
    assert server.metric("bytes_total", 'direction="write"') > 4 * MIB
    assert server.metric("latency_seconds_count", 'operation="seal"') >= 3
    server.stop()
    server.start()
    families = {f.name: f for f in text_string_to_metric_families(server.get("/metrics")[1])}
    (age,) = families["stillframe_snapshot_age_seconds"].samples
    assert age.labels == {"tenant": "default", "run": run} and 0 <= age.value < 600
    assert families["stillframe_latency_seconds"].type == "histogram"

    assert server.get("/healthz") == (200, "ok\n")
    assert server.get("/other")[0] == 404
    shutil.rmtree(server.drive)
    assert server.get("/healthz")[0] == 503


def test_doctor_gives_a_verdict_and_a_fix_and_leaves_nothing(serve, tmp_path):
    def checks(*location, status=0):
        output = stillframe_command("doctor", "--json", *location, status=status, cwd=tmp_path)
        return {row["check"]: row for row in json.loads(output.stdout)}

    found = checks("new/run")
    assert {"gpu", "driver", "gpudirect", "rdma", "memlock", "io_uring", "o_direct"} <= set(found)
    assert found["location"]["verdict"] == "ok" and not list(tmp_path.iterdir())
    assert "sf://" in checks("store:7411/run")["location"]["fix"]
    server = serve()
    assert checks(server.url(""))["route"]["detail"].startswith("TCP")
    server.stop()
    failure = checks(server.url(), status=1)["location"]
    assert failure["verdict"] == "fail" and "stillframe serve" in failure["fix"]


def test_bench_reports_each_transport_and_leaves_nothing(serve, location):
    server = serve()
    rdma, tcp = json.loads(
        stillframe_command("bench", server.url(), "--size", "9M", "--json").stdout
    )
    assert "no RDMA" in rdma["problem"] and rdma["save_bytes_per_second"] is None
    assert tcp["bytes"] == server.metric("bytes_total", 'direction="read"') == 9 * MIB
    assert "local" in stillframe_command("bench", location, "--size", "1M", "--clients", "2").stdout
    assert not list(location.iterdir()) and not list(server.drive.rglob("*.sf*"))


SAVE_AT_ONCE = """
import sys, numpy, stillframe
url, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
weights = numpy.arange(2**19)
runs = [stillframe.Checkpointer(f"{url}{first + n}", {"w": weights}) for n in range(count)]
print(flush=True)
sys.stdin.read()
for run in runs:
    run.save(1)
"""


def test_256_clients_save_at_once_within_the_pool(serve):
    server = serve("--pool", "128M", keys=[ALICE], key=ALICE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    clients = [
        subprocess.Popen(python_command(SAVE_AT_ONCE, server.url(), 64 * n, 64), **pipes)
        for n in range(4)
    ]
    assert all(client.stdout.readline() for client in clients)
    for client in clients:
        client.stdin.close()
    assert [client.wait() for client in clients] == [0] * 4
    assert len(list(server.drive.rglob("*.commit.sf"))) == 256
    assert stillframe.load(server.url("run255"))["w"][-1] == 2**19 - 1
    server.assert_nothing_is_held()
    assert server.peak_memory() < 128 * MIB + 256e6
