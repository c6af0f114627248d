"""Real faults of real file systems. The C tests inject the rest."""

import json
import os
import platform
import random
import shlex
import shutil
import sys

import numpy as np
import pytest
import stored_format
import torch
from helpers import (
    Job,
    assert_same,
    copy_of,
    flip_bit,
    needs_mounts,
    python_command,
    run,
    run_python,
    steps_in,
    stored_file,
)
from settings import LONG, ROOT

import stillframe


def run_on(file_system, directory, code):
    """Runs Python with a file system mounted on `directory`, for that process alone."""
    directory.mkdir()
    mount = f'mount -t {file_system} none "$0" && exec "$@"'
    return run(
        ["unshare", "--mount", "sh", "-c", mount, directory, *python_command(code, directory)]
    )


@pytest.fixture
def first_of_two(location):
    """Saves steps 1 and 2, and gives the state of step 1."""
    job = Job(width=64)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        first = copy_of(job.train().state)
        ckpt.save(1)
        job.train()
        ckpt.save(2)
    return first


HARMS = {
    "flipped": lambda path: flip_bit(path, 100),
    "truncated": lambda path: os.truncate(path, 200),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": os.remove,
}


@pytest.mark.parametrize("kind", ["data", "manifest", "commit"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_snapshot_gives_way_to_the_one_before(location, first_of_two, caplog, harm, kind):
    HARMS[harm](stored_file(location, 2, kind))
    job = Job(seed=1, width=64)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        assert ckpt.restore() == 1
    assert_same(copy_of(job.state), first_of_two)
    assert "passing over step 2" in caplog.text
    assert_same(stillframe.load(location), first_of_two)
    with pytest.raises((stillframe.DamagedError, stillframe.NotFoundError), match="step 2"):
        stillframe.load(location, 2)


@pytest.mark.parametrize(("harm", "kind"), [("flipped", "data"), ("missing", "commit")])
def test_a_run_with_nothing_intact_never_starts_afresh(location, first_of_two, harm, kind):
    for step in (1, 2):
        HARMS[harm](stored_file(location, step, kind))
    ckpt = stillframe.Checkpointer(location, Job(width=64).state)
    with pytest.raises(stillframe.DamagedError, match="fresh=True"):
        ckpt.restore()
    with pytest.raises(stillframe.UsageError, match=r"already has snapshots|partly filled"):
        ckpt.save(1)


def test_what_a_failed_restore_left_is_never_saved(location, first_of_two):
    flip_bit(stored_file(location, 1, "data"))
    with stillframe.Checkpointer(location, Job(width=64).state) as ckpt:
        ckpt.restore()
        with pytest.raises(stillframe.DamagedError):
            ckpt.restore(1)
        with pytest.raises(stillframe.UsageError, match="partly filled"):
            ckpt.save(3)
        ckpt.restore()
        ckpt.save(3)
    assert steps_in(location) == [1, 2, 3]


def test_a_fallback_that_does_not_fit_says_that_the_state_was_touched(location):
    stillframe.save({"x": np.ones(1)}, location, 1)
    stillframe.save({"x": np.ones(2)}, location, 2)
    flip_bit(stored_file(location, 2, "data"))
    with pytest.raises(stillframe.DamagedError, match="partly filled"):
        stillframe.Checkpointer(location, {"x": np.zeros(2)}).restore()


def test_a_run_that_was_deleted_is_not_called_intact(location):
    ckpt = stillframe.Checkpointer(location, {})
    ckpt.save(1)
    ckpt.wait()
    shutil.rmtree(location)
    with pytest.raises(stillframe.Error, match="cannot save step 2") as failure:
        ckpt.save(2).wait()
    assert "is intact" not in str(failure.value)


def forge_values(location, state):
    manifest = stored_file(location, 0, "manifest")
    payload = stored_format.read_record(manifest)
    values = b'{"stillframe":1,"state":%s}\0' % state.encode()
    payload = payload[: payload.index(b'{"stillframe"')] + values
    stored_format.replace_manifest(stored_file(location, 0, "commit"), manifest, payload)


@pytest.mark.parametrize(
    "state",
    [
        "[" * 100_000,
        "[" * 600 + "]" * 600,
        '{"$tensor":5}',
        '{"$tensor":"a"}',
        '{"$tensors":0,"keys":[1,2]}',
        '{"$tensor":0,"requires_grad":true}',
        '{"$tuple":{"$range":[0,1000000000000,1]}}',
        '{"$bytes":1000000000000}',
        '{"$bytes_row":5}',
        '[{"$bytes_row":0},{"$bytes_row":0}]',
        '{"$number":0}',
        '{"$scalar":["O","0000000000000000"]}',
        '{"$torch":["dtype","load"]}',
        '{"$composite":"os.system","parts":{},"details":{}}',
        '{"$composite":"sparse_coo","parts":{},"details":5}',
        '{"$pickle":"gASV"}',
    ],
    ids=lambda state: state[:30],
)
def test_forged_values_with_right_digests_are_refused(location, state):
    stillframe.save(torch.arange(3), location)
    forge_values(location, '[{"$tensor":0}]')
    assert_same(stillframe.load(location), [torch.arange(3)])
    forge_values(location, state)
    with pytest.raises(stillframe.Error):
        stillframe.load(location)


def test_a_newer_format_is_refused_and_not_passed_over(location, first_of_two):
    commit = stored_file(location, 2, "commit")
    stored_format.write_record(commit, stored_format.read_record(commit), version=2)
    with pytest.raises(stillframe.Error, match="newer stillframe"):
        stillframe.load(location)
    assert [row.status for row in stillframe.snapshots(location)] == ["ok", "unsupported"]


@needs_mounts
def test_a_full_disk_is_a_prompt_error_that_harms_nothing(location):
    code = """
        import json, os, sys
        import numpy as np, stillframe
        state = {"x": np.ones(2**19)}
        with stillframe.Checkpointer(sys.argv[1], state) as ckpt:
            ckpt.save(1), ckpt.save(2).wait()
            files = sorted(os.listdir(sys.argv[1]))
            state["x"] += 1
            try:
                ckpt.save(3).wait()
            except stillframe.Error as error:
                print(error)
            assert sorted(os.listdir(sys.argv[1])) == files
            assert stillframe.load(sys.argv[1], 2)["x"].all()
            state["x"] = np.ones(5)
            ckpt.save(4)
        print([row.step for row in stillframe.snapshots(sys.argv[1])])
    """
    error, steps = run_on("tmpfs -o size=10m", location, code).stdout.splitlines()
    for part in ("cannot save step 3", "needs 4.2 MB", "Step 2 is intact", "pass keep=1"):
        assert part in error
    assert json.loads(steps) == [1, 2, 4]


SAVE_TWICE = """
import sys
import numpy as np, stillframe
with stillframe.Checkpointer(sys.argv[1], {"x": np.arange(2**20)}) as ckpt:
    ckpt.save(1), ckpt.save(2)
assert (stillframe.load(sys.argv[1])["x"] == np.arange(2**20)).all()
print(ckpt.stats()["io"])
"""


@needs_mounts
def test_a_file_system_without_o_direct_is_used_and_named_once(location):
    result = run_on("ramfs", location, SAVE_TWICE)
    assert "buffered" in result.stdout
    assert result.stderr.count("refuses O_DIRECT") == 1


# A seccomp filter that answers io_uring_setup with EPERM, as Docker's does.
BLOCK_IO_URING = """
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(program))) == 0
"""


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64"), reason="io_uring's number is unknown here"
)
def test_blocked_io_uring_falls_back_and_says_so_once(location):
    result = run_python(BLOCK_IO_URING + SAVE_TWICE, location)
    assert "threads" in result.stdout
    assert result.stderr.count("io_uring is not available") == 1


@pytest.mark.parametrize(
    "name",
    ["with spaces", "déjà 雪", "slash/", "a/b//c/.", "~/home", "link", "%s (x) $ *", "\udcff"],
    ids=ascii,
)
def test_odd_paths_work_and_other_files_are_never_touched(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to("target")
    stillframe.save({"x": np.zeros(1)}, name)
    real = (tmp_path / os.path.expanduser(name)).resolve()
    others = ["notes.txt", "model.sf", "step-1.commit.sf", "attempt-01.sf", "x.sf.part"]
    for other in others:
        (real / other).write_text(other)
    with stillframe.Checkpointer(name, {"x": np.ones(1)}, keep=1) as ckpt:
        os.chdir("/")
        ckpt.restore()
        ckpt.save(1)
    assert steps_in(real) == [1]
    assert [(real / other).read_text() for other in others] == others


def test_a_file_in_the_way_is_named_and_kept(location):
    location.write_text("a torch.save file")
    for use in (stillframe.load, lambda path: stillframe.save(1, path)):
        with pytest.raises(stillframe.Error, match=f"{location}.*directory"):
            use(location)
    assert location.read_text() == "a torch.save file"


TRAIN_UNTIL_CUT = """
import os, sys
import numpy as np, stillframe
state = {"x": np.zeros(400_000)}
with stillframe.Checkpointer(os.environ["MNT"] + "/new/run", state, keep=1) as ckpt:
    for step in range(1, int(sys.argv[2]) + 1):
        state["x"][:] = step
        ckpt.save(step).wait()
        with open(sys.argv[1], "a") as reported:
            print(step, file=reported)
    os.kill(os.getpid(), 9)
"""

CHECK_AFTER_CUT = """
import os, sys
import numpy as np, stillframe
state = {"x": np.zeros(400_000)}
with stillframe.Checkpointer(os.environ["MNT"] + "/new/run", state, keep=1) as ckpt:
    step = ckpt.restore()
    assert (state["x"] == step).all()
    ckpt.save(step + 1)
print(step)
"""


@needs_mounts
@pytest.mark.skipif(not os.path.exists("/dev/loop-control"), reason="needs loop devices")
@pytest.mark.parametrize("seed", range(100 if LONG else 8))
def test_what_was_reported_durable_survives_a_power_cut(tmp_path, seed):
    reported = tmp_path / "reported"
    reported.write_text("0\n")
    # The first two are cut right after a report, and the others at any moment.
    steps = seed + 1 if seed < 2 else 10**9
    moment = [] if seed < 2 else ["--after", str(random.Random(seed).uniform(0.2, 1.2))]
    # The job outlives its file system for a moment, and may complain of that.
    train = f"exec {shlex.join(python_command(TRAIN_UNTIL_CUT, reported, steps))} 2>/dev/null"
    check = shlex.join(python_command(CHECK_AFTER_CUT))
    # Or another test's new namespace could copy the mount, and keep the dead file system alive.
    rig = ["unshare", "--mount", sys.executable, ROOT / "tests/rigs/power-cut"]
    result = run([*rig, *moment, train, check])
    durable = int(reported.read_text().split()[-1])
    assert int(result.stdout) in (durable, durable + 1)
    assert "damaged" not in result.stderr
