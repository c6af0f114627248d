import json
import os
import pty
import subprocess

import numpy as np
import pytest
from helpers import assert_same, flip_bit, steps_in, stored_file
from helpers import stillframe_command as command
from settings import COMMAND

import stillframe


def as_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def outcomes(*arguments, **options):
    return {row["step"]: row["outcome"] for row in as_json(*arguments, **options)}


@pytest.fixture
def run(location):
    state = {"model": {"w": np.zeros((3, 1000), np.float32)}}
    with stillframe.Checkpointer(location, state, keep=None, meta={"rate": 0.5}) as ckpt:
        for step in (10, 20, 30, 40):
            state["model"]["w"][:] = step
            ckpt.save(step, {"loss": 1 / step}, tag="best" if step == 10 else None)
    return location


def test_ls_lists_oldest_first_as_python_does(run):
    rows = as_json("ls", run)
    assert rows == stillframe.snapshots(run)
    assert [(row["step"], row["status"], row["bytes"]) for row in rows] == [
        (step, "ok", 12_000) for step in (10, 20, 30, 40)
    ]
    assert rows[0]["stored_bytes"] > 12_000 and rows[0]["time"].endswith("Z")
    lines = command("ls", run).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["STEP", "10", "20", "30", "40"]
    assert lines[1].endswith("ok, tag best")


def test_ls_of_an_empty_directory_and_of_none(tmp_path):
    assert as_json("ls", tmp_path) == []
    assert "absent" in command("ls", tmp_path / "absent", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_show_describes_the_newest_or_the_one_named(run):
    shown = as_json("show", run)
    assert (shown["step"], shown["meta"], shown["extra"]) == (40, {"rate": 0.5}, {"loss": 0.025})
    (tensor,) = shown["tensors"]
    assert (tensor["name"], tensor["dtype"], tensor["shape"]) == ("model/w", "float32", [3, 1000])
    assert as_json("show", run, "--tag", "best")["step"] == 10
    assert "model/w  float32[3, 1000]" in command("show", run, "--step", 20).stdout
    assert "10, 20, 30, 40" in command("show", run, "--step", 25, status=1).stderr


def test_stored_text_cannot_drive_the_terminal_or_break_the_json(location):
    name = 'a"\x1b[2J\x9b%n'
    stillframe.save({name: np.ones(1)}, location, tag='"%s\\')
    assert not {"\x1b", "\x9b"} & set(command("show", location).stdout)
    shown = as_json("show", location)
    assert (shown["tensors"][0]["name"], shown["tag"]) == (name, '"%s\\')


def test_verify_finds_what_ls_cannot(run):
    assert set(outcomes("verify", run).values()) == {"ok"}
    flip_bit(stored_file(run, 20, "data"), 999)
    command("ls", run)
    assert outcomes("verify", run, status=1) == {10: "ok", 20: "failed", 30: "ok", 40: "ok"}
    assert "step 20: damaged" in command("verify", run, status=1).stdout
    command("verify", run, "--step", 30)
    stored_file(run, 30, "manifest").unlink()
    assert as_json("ls", run, status=1)[2]["status"] == "damaged"


def test_prune_spares_tags_and_a_dry_run_removes_nothing(run):
    files = sorted(run.iterdir())
    assert as_json("prune", run)["steps"] == []
    planned = as_json("prune", run, "--keep", 1, "--dry-run")
    assert "would remove step 20" in command("prune", run, "--keep=1", "--dry-run").stdout
    assert (planned["steps"], sorted(run.iterdir())) == ([20, 30], files)
    command("prune", run, "--keep", 1, "--keep-every", 15)
    assert steps_in(run) == [10, 30, 40]


def test_prune_trusts_no_damaged_snapshot(run):
    flip_bit(stored_file(run, 40, "data"))
    assert "nothing was removed" in command("prune", run, "--keep", 1, status=1).stderr
    assert steps_in(run) == [10, 20, 30, 40]
    command("prune", run, "--keep", 1, "--damaged")
    assert steps_in(run) == [10, 30]


def test_prune_removes_abandoned_snapshots_only_when_told(run):
    with stillframe.Checkpointer(run, {}, fresh=True) as ckpt:
        ckpt.save(1)
    assert as_json("prune", run, "--keep", 1)["steps"] == []
    assert as_json("prune", run, "--abandoned")["steps"] == [20, 30, 40]


def test_cp_copies_checks_and_catches_up(run, tmp_path):
    copy = tmp_path / "deep" / "copy"
    assert outcomes("cp", run, copy, "--step", 20) == {20: "copied"}
    flip_bit(stored_file(run, 30, "data"))
    found = outcomes("cp", run, copy, status=1)
    assert found == {10: "copied", 20: "present", 30: "failed", 40: "copied"}
    command("verify", copy)
    assert steps_in(copy) == [10, 20, 40]
    assert_same(stillframe.load(copy, tag="best"), stillframe.load(run, 10))


def test_cp_mends_a_damaged_copy_but_never_from_a_damaged_one(run, tmp_path):
    copy = tmp_path / "copy"
    command("cp", run, copy)
    for step in (10, 20, 30):
        flip_bit(stored_file(copy, step, "data"))
    flip_bit(stored_file(run, 20, "data"))
    stored_file(copy, 30, "commit").unlink()
    found = outcomes("cp", run, copy, status=1)
    assert found == {10: "replaced", 20: "failed", 30: "replaced", 40: "present"}
    assert outcomes("verify", copy, status=1) == {10: "ok", 20: "failed", 30: "ok", 40: "ok"}


def test_cp_refuses_another_jobs_directory(run, tmp_path):
    stillframe.save("precious", tmp_path / "other")
    assert "another job" in command("cp", run, tmp_path / "other", status=1).stderr
    assert stillframe.load(tmp_path / "other") == "precious"


def test_a_progress_bar_is_drawn_only_on_a_terminal(run):
    assert command("verify", run).stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run([COMMAND, "verify", run], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    os.close(theirs)
    assert b"verifying [" in os.read(ours, 4096)
    os.close(ours)


@pytest.mark.parametrize("name", ["ls", "show", "verify", "prune", "cp"])
def test_help(name):
    assert f"\n  {name} " in command("--help").stdout
    assert "--json" in command(name, "--help").stdout


def test_version():
    assert command("--version").stdout == f"stillframe {stillframe.__version__}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Usage"),
        ("list x", 'no command "list"'),
        ("ls", "expected LOCATION"),
        ("cp x", "expected FROM_LOCATION"),
        ("ls x --keep 1", "no option --keep"),
        ("show x --step", "--step needs a value"),
        ("show x --step -1", "whole number"),
        ("prune x --keep 0", "above 0"),
        ("prune x --keep-every 5", "needs --keep"),
    ],
)
def test_wrong_usage_exits_with_2(words, message):
    assert message in command(*words.split(), status=2).stderr
