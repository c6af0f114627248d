import json
import os
import shutil

import numpy as np
import pytest
from helpers import flip_bit, stored_file, write_program
from helpers import stillframe_command as command
from serving import ALICE, BOB

import stillframe

STEPS = {"a b+c%2F é": 3, "sweep/run9": 9, "sweep/run10": 10, "sweeper": 5}


def save(location, step, **options):
    stillframe.save({"w": np.full(3000, step)}, location, step=step, **options)


def fill(locate):
    for name, step in STEPS.items():
        save(locate(name), step - 1)
        save(locate(name), step)


def rows_of(location, **options):
    return json.loads(command("ls", location, "--json", **options).stdout)


def steps_of(location, **options):
    return {row["run"]: row["step"] for row in rows_of(location, **options)}


def assert_lists_all(top):
    rows = rows_of(top)
    assert [(row["run"], row["step"]) for row in rows] == list(STEPS.items())
    for row in rows:
        snapshots = rows_of(row["location"])
        assert (row["snapshots"], row["status"], row["time"]) == (2, "ok", snapshots[-1]["time"])
        assert row["stored_bytes"] >= sum(each["stored_bytes"] for each in snapshots)
        assert 0 <= row["age_seconds"] < 600
    assert steps_of(f"{top}/sweep") == steps_of(f"{top}/sweep/") == {"run9": 9, "run10": 10}
    return rows


def test_a_folder_lists_its_runs_and_nothing_else_and_is_only_read(tmp_path):
    top = tmp_path / "top"
    fill(lambda name: top / name)
    (top / "empty/deeper").mkdir(parents=True)
    for name in ("notes.txt", "empty/model.sf", "sweeper/train.log"):
        (top / name).write_text("x" * 5000)
    os.mkfifo(top / "pipe.sf")
    save(top / ".snapshot/old", 1)
    for name, target in {"latest": "sweeper", "up": "..", "loop": "loop", "gone": "no"}.items():
        (top / name).symlink_to(target)
    before = {path: path.lstat().st_mtime_ns for path in top.rglob("*")}
    rows = assert_lists_all(top)
    assert rows[-1]["stored_bytes"] == sum(p.stat().st_size for p in top.glob("sweeper/*.sf"))
    lines = [line.split() for line in command("ls", top).stdout.splitlines()]
    assert lines[0] == ["STEP", "AGE", "SNAPSHOTS", "STORED", "STATUS", "RUN"]
    assert [lines[2][i] for i in (0, 2, 5, 6)] == ["9", "2", "ok", "sweep/run9"]
    assert {path: path.lstat().st_mtime_ns for path in top.rglob("*")} == before
    assert command("ls", top / "empty").stdout == "no snapshots\n"

    save(tmp_path / "elsewhere", 7)
    (top / "linked").symlink_to(tmp_path / "elsewhere")
    save(top / "sweeper/inner", 8)
    assert steps_of(top) == STEPS | {"linked": 7, "sweeper/inner": 8}
    assert [row["step"] for row in rows_of(top / "sweeper")] == [4, 5]


def test_a_run_in_trouble_has_its_row_and_hides_no_other(tmp_path):
    for name in ("good", "flipped", "lost", "shut", "new", "odd"):
        save(tmp_path / name, 1)
    (tmp_path / "odd").rename(tmp_path / "odd\x1b[2J")
    flip_bit(stored_file(tmp_path / "flipped", 1, "commit"))
    stored_file(tmp_path / "lost", 1, "commit").unlink()
    for path in [*tmp_path.glob("new/step-*"), *tmp_path.glob("new/committed-*")]:
        path.unlink()
    (tmp_path / "shut").chmod(0)
    # Root reads anything, unless it gives that up.
    modest = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    rows = {row["run"]: row for row in rows_of(tmp_path, status=1, prefix=modest)}
    (tmp_path / "shut").chmod(0o700)
    statuses = [rows[name]["status"] for name in ("good", "flipped", "lost", "shut", "new")]
    assert statuses == ["ok", "damaged", "damaged", "unreadable", "empty"]
    assert "commits are gone" in rows["lost"]["problem"]
    assert (rows["new"]["step"], rows["new"]["age_seconds"]) == (None, None)
    assert "\x1b" not in command("ls", tmp_path, status=1).stdout


def test_a_search_that_reaches_a_limit_says_so(tmp_path):
    deepest = "/".join("d" * 8)
    save(tmp_path / "deep" / deepest, 1)
    assert steps_of(tmp_path / "deep") == {deepest: 1}
    save(tmp_path / "deep" / deepest / "d", 2)
    result = command("ls", tmp_path / "deep", status=1)
    assert "over 8 levels down" in result.stderr and len(result.stdout.splitlines()) == 2
    (tmp_path / "wide").mkdir()
    for number in range(20_001):
        os.mkdir(f"{tmp_path}/wide/{number}")
    assert "stopped at 20000 folders" in command("ls", tmp_path / "wide", status=1).stderr


def test_a_server_lists_the_keys_tenant_alone(serve, monkeypatch):
    reader = "alice:" + "c3" * 32
    server = serve(keys=[ALICE, BOB, f"{reader} read-only"], key=BOB)
    top = server.url("").rstrip("/")
    assert (command("ls", top).stdout, rows_of(top)) == ("no runs\n", [])
    save(server.url("secret"), 1)
    monkeypatch.setenv("STILLFRAME_KEY", ALICE)
    fill(server.url)
    monkeypatch.setenv("STILLFRAME_KEY", reader)
    assert_lists_all(top)
    assert steps_of(f"{top}/") == STEPS
    assert 'no run "swee"' in command("ls", server.url("swee"), status=1).stderr
    monkeypatch.setenv("STILLFRAME_KEY", "alice:" + "d4" * 32)
    assert "does not know this key" in command("ls", top, status=1).stderr
    monkeypatch.delenv("STILLFRAME_KEY")
    assert "needs a key" in command("ls", top, status=1).stderr
    server.assert_nothing_is_held()


def test_a_server_lists_more_runs_than_fit_in_a_frame(serve):
    server = serve()
    names = [f"{number}{'x' * 240}" for number in range(40)]
    for name in names:
        (server.drive / "default" / name).mkdir(parents=True)
    assert list(steps_of(server.url(""))) == names
    server.stop()
    assert "cannot reach" in command("ls", server.url(""), status=1).stderr


def test_a_prefix_lists_its_runs_and_only_reads(bucket, proxy, tmp_path, monkeypatch):
    fill(lambda name: bucket.url(f"top/{name}"))
    for key in ("top/", "top/data/x.bin", "top/sweeper/log.txt", "topmost/attempt-1.sf"):
        bucket.write(key, b"")
    methods = set()
    proxy.fault = lambda request: methods.add(request.method)
    rows = assert_lists_all(bucket.url("top"))
    assert rows[-1]["stored_bytes"] == sum(len(bucket.read(k)) for k in bucket.keys("sweeper/"))
    assert steps_of(bucket.url("")) == {f"top/{k}": v for k, v in STEPS.items()} | {"topmost": None}
    assert rows_of(bucket.url("nothing")) == []
    assert methods == {"GET"}

    keys = {"Version": 1, "AccessKeyId": os.environ["AWS_ACCESS_KEY_ID"]}
    keys["SecretAccessKey"] = os.environ["AWS_SECRET_ACCESS_KEY"]
    program, asked = tmp_path / "keys", tmp_path / "asked"
    write_program(program, f"#!/bin/sh\necho >> {asked}\necho '{json.dumps(keys)}'\n")
    monkeypatch.setenv("STILLFRAME_CREDENTIAL_PROCESS", str(program))
    assert steps_of(bucket.url("top")) == STEPS
    assert len(asked.read_text()) <= 2


def test_a_mirror_of_folders_lists_its_runs_with_a_member_absent_too(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for name, step in STEPS.items():
        save([a / name, b / name], step, copies=2)
    rows = rows_of(f"mirror:{a},{b}")
    assert {row["run"]: row["step"] for row in rows} == STEPS
    assert rows[-1]["location"] == f"mirror:{a}/sweeper,{b}/sweeper"
    assert rows[-1]["stored_bytes"] == sum(p.stat().st_size for p in tmp_path.glob("?/sweeper/s*"))
    assert all("mirror:" in row["problem"] for row in rows_of(a, status=1))
    shutil.rmtree(b)
    result = command("ls", f"mirror:{a},{b}", status=1)
    assert "one member are left out" in result.stderr and result.stdout.count(" ok ") == len(STEPS)


@pytest.mark.parametrize("kind", ["servers", "raw drive"])
def test_several_servers_and_a_raw_drive_list_their_runs(kind, serve, tmp_path):
    if kind == "servers":
        top = "sf://" + ",".join(serve("--host", n, name=n).addresses["listen"] for n in "ab")
    else:
        with open(top := tmp_path / "image", "wb") as file:
            file.truncate(256 << 20)
        command("format", top)
    fill(lambda name: f"{top}/{name}")
    assert_lists_all(top)
