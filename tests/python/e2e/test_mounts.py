"""Real mounts that hang or refuse."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from helpers import needs_mounts, run, steps_in, stillframe_command
from serving import eventually

import stillframe

pytestmark = [
    needs_mounts,
    pytest.mark.skipif(not shutil.which("bindfs"), reason="these mounts are made by bindfs"),
]


class Mount:
    def __init__(self, folder, *options):
        self.back, self.path = folder / "back", folder / "mount"
        self.back.mkdir(parents=True)
        self.path.mkdir()
        self.process = subprocess.Popen(["bindfs", "-f", *options, self.back, self.path])
        eventually(lambda: os.path.ismount(self.path))

    @contextlib.contextmanager
    def hung(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "1")
    mounts = []
    yield lambda *options: mounts.append(Mount(tmp_path / str(len(mounts)), *options)) or mounts[-1]
    for each in mounts:
        run(["umount", "--lazy", each.path])
        each.process.kill()
        each.process.wait()


def step_until(ckpt, state, condition):
    def advance():
        state["w"] += 1
        ckpt.step(int(state["w"][0]))
        return condition()

    eventually(advance)


def test_a_job_trains_through_a_hang_and_saves_again_after_it(mount, caplog):
    drive, state = mount(), {"w": np.zeros(1000)}
    with stillframe.Checkpointer(drive.path / "run", state, overhead=0.5) as ckpt:
        ckpt.save(0).wait()
        with drive.hung():
            step_until(ckpt, state, lambda: ckpt.stats()["dropped"] and "has hung" in caplog.text)
            assert "if the mount answers" in caplog.text
        step_until(ckpt, state, lambda: ckpt.stats()["durable_step"] > 0)
    stillframe_command("verify", drive.path / "run")
    assert stillframe.load(drive.path / "run")["w"][0] == steps_in(drive.path / "run")[-1]
    assert not list(drive.back.glob("run/*.part"))


def test_a_hang_past_outage_seconds_raises_and_close_returns(mount):
    drive, state = mount(), {"w": np.zeros(1000)}
    ckpt = stillframe.Checkpointer(drive.path / "run", state, overhead=0.5, outage_seconds=2)
    ckpt.save(0).wait()
    with drive.hung():
        with pytest.raises(stillframe.UnreachableError, match="outage_seconds"):
            step_until(ckpt, state, lambda: False)
        with contextlib.suppress(stillframe.UnreachableError):
            ckpt.close()
    assert stillframe.load(drive.back / "run")["w"][0] == 0


def test_every_call_that_waits_raises_during_a_hang(mount):
    drive, state = mount("-o", "entry_timeout=0,attr_timeout=0"), {"w": np.ones(1000)}
    stillframe.save(state, drive.path / "run", 1)
    with stillframe.Checkpointer(drive.path / "run", state) as ckpt:
        with drive.hung():
            for call in (ckpt.restore, lambda: stillframe.Checkpointer(drive.path / "new", state)):
                with pytest.raises(stillframe.UnreachableError, match="file system"):
                    call()
            assert "has hung" in stillframe_command("ls", drive.path / "run", status=1).stderr
        assert ckpt.restore() == 1
        with drive.hung(), pytest.raises(stillframe.UnreachableError, match="has hung"):
            ckpt.save(2).wait()
        ckpt.save(3).wait()
    assert steps_in(drive.path / "run") == [1, 3]


def test_a_mirror_does_without_a_member_that_hangs_and_takes_it_back(mount, tmp_path, caplog):
    drive, state = mount(), {"w": np.arange(2.0**21)}
    members = [tmp_path / "one", drive.path / "two", mount().path / "three"]
    with stillframe.Checkpointer(members, state, copies=2, keep=None) as ckpt:
        ckpt.save(1).wait()
        with drive.hung():
            state["w"] += 1
            ckpt.save(2).wait()
            state["w"][:] = 0
            assert ckpt.restore() == 2
            assert "going on without" in caplog.text
        assert np.array_equal(state["w"], np.arange(2.0**21) + 1)
        caplog.set_level("INFO", "stillframe")
        for step in range(3, 200):
            ckpt.save(step).wait()
            if "is back" in caplog.text:
                break
            time.sleep(0.5)
        assert "is back" in caplog.text


def test_a_read_only_mount_is_not_put_down_to_permissions(mount):
    with pytest.raises(stillframe.Error, match="Read-only file system at"):
        stillframe.save(1, mount("-r").path / "run")


def test_another_users_directory_is_named_with_its_owner(tmp_path):
    tmp_path.joinpath("theirs").mkdir(0o755)
    shutil.chown(tmp_path / "theirs", "nobody")
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    said = stillframe_command("bench", tmp_path / "theirs" / "run", status=1, prefix=powerless)
    assert "theirs belongs to nobody and has mode 755" in said.stderr
