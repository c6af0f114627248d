"""Several directories, drives and servers, used as their users would."""

import json
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest
import torch
from helpers import Job, assert_same, copy_of, flip_bit, steps_in, stillframe_command
from serving import ALICE, eventually
from settings import LONG

import stillframe
from stillframe import Checkpointer

MIB = 2**20


@pytest.fixture
def paths(location, tmp_path):
    return [tmp_path / name for name in ("a", "b", "c")]


@pytest.fixture
def image(tmp_path):
    with open(tmp_path / "image", "wb") as file:
        file.truncate(64 * MIB)
    return tmp_path / "image"


def whole(paths):
    return "mirror:" + ",".join(map(str, paths))


def weights(step, mib=12):
    return {"weights": torch.arange(mib * MIB // 4, dtype=torch.int32) + step}


def report(*arguments, status=0):
    rows = json.loads(stillframe_command(*arguments, "--json", status=status).stdout)
    return {row["step"]: row["outcome"] for row in rows}


def data_of(step, *directories):
    pattern = f"step-{step:010d}.*.data[_+]s[0-9].sf"
    return sorted(path for directory in directories for path in directory.rglob(pattern))


def test_a_run_resumes_bit_for_bit_without_any_one_directory(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["a,1", "b\\", "c \\, é"]
    job = Job(width=768)
    with Checkpointer(names, job.state, copies=2) as ckpt:
        ckpt.restore()
        job.train(2)
        ckpt.save(2).wait()
        monkeypatch.chdir("/")
        assert ckpt.restore() == 2
    assert ckpt.stats()["route"].startswith("2 copies on 3 members, 0 absent")
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    expected = copy_of(job.train().state)
    for name in names:
        (tmp_path / name).rename(tmp_path / "away")
        resumed = Job(seed=1, width=768)
        with Checkpointer([tmp_path / name for name in reversed(names)], resumed.state) as ckpt:
            assert ckpt.restore() == 2
        assert_same(copy_of(resumed.train().state), expected)
        (tmp_path / "away").rename(tmp_path / name)


def test_a_new_checkpointer_closes_the_old_one_whatever_the_order(paths):
    old = Checkpointer(paths, {}, copies=2)
    Checkpointer(whole(reversed(paths)), {})
    with pytest.raises(stillframe.Error, match="is closed"):
        old.save(1)


def test_verify_and_repair_say_exactly_which_snapshots_are_affected(paths):
    for step in (1, 2, 3, 4):
        stillframe.save(weights(step), paths, step, copies=2)
    assert report("verify", whole(paths)) == dict.fromkeys((1, 2, 3, 4), "ok")
    for path in data_of(1, *paths):
        flip_bit(path)
    flip_bit(data_of(2, *paths)[0], 8 * MIB)
    data_of(4, *paths)[0].unlink()
    found = {1: "failed", 2: "degraded", 3: "ok", 4: "degraded"}
    assert report("verify", whole(paths), status=1) == found
    line = stillframe_command("verify", whole(paths), "--step", 2, status=1).stdout
    assert line.startswith("step 2: degraded") and f"on {paths[0]}, the chunk at byte" in line
    assert "repair" in stillframe_command("prune", whole(paths), "--keep", 1, status=1).stderr
    assert report("repair", whole(paths), status=1) == found | {2: "repaired", 4: "repaired"}
    stillframe_command("prune", whole(paths), "--damaged")
    assert report("verify", whole(paths)) == dict.fromkeys((2, 3, 4), "ok")


def test_a_lost_directory_is_replaced_and_then_another_may_go(paths):
    stillframe.save(weights(1), paths, 1, copies=2)
    for path in paths:
        shutil.rmtree(path)
        assert "--replace" in stillframe_command("verify", whole(paths), status=1).stderr
        assert report("repair", whole(paths), "--replace") == {1: "repaired"}
        # So that there is something on it to lose.
        stillframe.save(weights(1), paths, 1)
        stillframe_command("prune", whole(paths), "--keep", 1)
    assert_same(stillframe.load(paths), weights(1))


def test_with_one_copy_a_lost_member_is_an_error_until_the_loss_is_accepted(paths):
    stillframe.save(weights(1), paths, 1)
    shutil.rmtree(paths[1])
    with pytest.raises(stillframe.Error, match="may hold the only copy"):
        Checkpointer(paths, {})
    assert (
        "--accept-loss" in stillframe_command("repair", whole(paths), "--replace", status=1).stderr
    )
    stillframe_command("repair", whole(paths), "--replace", "--accept-loss", status=1)
    with pytest.raises(stillframe.DamagedError):
        stillframe.load(paths)
    stillframe.save(weights(2), paths, 2)
    assert_same(stillframe.load(paths), weights(2))


def test_a_mistyped_list_is_not_taken_for_one_odd_path(location, paths, tmp_path):
    stillframe.save({}, location, 1)
    assert "mirror: first" in stillframe_command("cp", location, whole(paths)[7:], status=1).stderr
    assert "once for each" in stillframe_command("serve", "--drive", whole(paths), status=1).stderr
    stillframe_command("cp", location, whole(paths).replace(",", ", "), cwd=tmp_path)
    assert sorted(tmp_path.iterdir()) == [*paths, location]


def test_a_mirror_that_holds_nothing_takes_more_copies_at_once(paths):
    stillframe_command("bench", whole(paths), "--size", "16M")
    stillframe.save(weights(1), paths, 1, copies=2)
    shutil.rmtree(paths[0])
    assert_same(stillframe.load(paths), weights(1))
    rows = json.loads(stillframe_command("doctor", "--json", whole(paths)).stdout)
    assert [row["verdict"] for row in rows if row["check"] == "mirror"] == ["warn"]


def test_small_files_on_a_raw_drive_count_in_full_and_a_run_can_be_removed(serve, image):
    stillframe_command("format", image)
    server = serve(keys=[ALICE + " quota=16M"], key=ALICE, drive=image)
    with pytest.raises(stillframe.Error, match="quota"):
        for step in range(1, 9):
            stillframe.save({}, server.url(), step)
    stillframe_command("prune", server.url(), "--all", "--keep", 1, status=2)
    assert "would remove" in stillframe_command("prune", server.url(), "--all", "--dry-run").stdout
    assert steps_in(server.url())
    stillframe_command("prune", server.url(), "--all")
    assert server.metric("run_bytes") == MIB
    assert Checkpointer(server.url(), {}).restore() == 0


def test_cp_goes_to_and_from_a_mirror_and_a_raw_drive(location, paths, image):
    assert "would format" in stillframe_command("format", "--dry-run", image).stdout
    assert json.loads(stillframe_command("format", "--json", image).stdout)["bytes"] == 63 * MIB
    assert "formatted already" in stillframe_command("format", image, status=1).stderr
    state = weights(1) | {str(size): torch.ones(size) for size in range(0, 300000, 9001)}
    stillframe.save(state, location, 1)
    assert report("cp", location, whole(paths), "--copies", 2) == {1: "copied"}
    assert report("verify", whole(paths)) == {1: "ok"}
    shutil.rmtree(paths[0])
    assert report("cp", whole(paths), image / "run") == {1: "copied"}
    assert_same(stillframe.load(image / "run"), state)
    assert "mirror: first" in stillframe_command("ls", f"{paths[1]},{paths[2]}", status=1).stderr


def test_an_empty_mount_point_in_fstab_is_refused(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("needs a mount namespace")
    (tmp_path / "fstab").write_text(f"UUID=0 {tmp_path}/nvme ext4 nofail 0 0\n")
    (tmp_path / "nvme").mkdir()
    script = 'mount -t tmpfs tmpfs /etc && cp "$0" /etc/fstab && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", script, tmp_path / "fstab"]
    result = stillframe_command(
        "serve", "--drive", tmp_path / "nvme/store", status=1, prefix=inside
    )
    assert "nvme is not mounted" in result.stderr and not list((tmp_path / "nvme").iterdir())


def test_a_ring_of_servers_survives_any_one_being_killed_or_frozen(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "8")
    servers = [serve("--host", name, name=name) for name in "abc"]
    url = f"sf://{','.join(server.addresses['listen'] for server in servers)}/run"
    chance, state = random.Random(5), weights(0, mib=48)
    for step in range(1, 31 if LONG else 5):
        victim, frozen, in_save = servers[step % 3], step % 4 == 0, step % 8 in (1, 3, 4, 6)
        number = signal.SIGSTOP if frozen else signal.SIGKILL
        blow = threading.Timer(chance.uniform(0, 0.06), victim.process.send_signal, [number])
        with Checkpointer(url, state, copies=2, keep=1) as ckpt:
            assert ckpt.restore() == step - 1
            state["weights"] += 1
            if in_save:
                blow.start()
            ckpt.save(step).wait()
            state["weights"].zero_()
            if not in_save:
                blow.start()
            assert ckpt.restore() == step
            blow.join()
            victim.stop()
        assert_same(state, weights(step, mib=48))
        shutil.rmtree(victim.drive)
        victim.start()
        assert "failed" not in report("repair", url, "--replace").values()
        assert set(report("verify", url).values()) == {"ok"}


def test_a_server_mends_its_drives_in_the_background_at_the_rate_given(serve, paths):
    drives = ["--drive", paths[1], "--drive", paths[2], "--copies", "2"]
    server = serve(*drives, "--scrub-every", "1", "--scrub-rate", "16M", drive=paths[0])
    started = time.monotonic()
    for step in (1, 2):
        stillframe.save(weights(step), server.url(), step)
    flip_bit(data_of(2, *paths)[0], 8 * MIB)
    assert_same(stillframe.load(server.url()), weights(2))
    eventually(lambda: "scrub: step 2 of default/run is repaired" in server.log())
    assert "step 1" not in server.log()
    # It waits after each read, so one is always ahead.
    read = server.metric("scrub_bytes_total")
    assert 12 * MIB < read < 8 * MIB + 16 * MIB * (time.monotonic() - started)


def test_a_server_goes_on_without_a_drive_and_takes_a_new_one(serve, paths):
    drives = ["--drive", paths[1], "--drive", paths[2]]
    server = serve(*drives, "--copies", "2", drive=paths[0])
    stillframe.save(weights(1), server.url(), 1)
    shutil.rmtree(paths[1])
    stillframe.save(weights(2), server.url(), 2)
    eventually(lambda: "step 1 of default/run is repaired" in server.log())
    assert server.metric("drives_absent") == 1 and server.get("/healthz")[0] == 200
    assert report("verify", server.url()) == {1: "ok", 2: "ok"}
    server.stop()
    assert "only copy" in stillframe_command("serve", "--drive", paths[0], status=1).stderr

    server = serve(*drives, "--replace", drive=paths[0])
    eventually(lambda: list(paths[1].glob("label-0000000003.sf")))
    shutil.rmtree(paths[0])
    assert_same(stillframe.load(server.url(), 1), weights(1))
    shutil.rmtree(paths[2])
    with pytest.raises(stillframe.Error, match="only copy"):
        steps_in(server.url())
    assert server.get("/healthz")[0] == 503


def test_a_servers_one_drive_gains_a_second_and_copies(serve, paths):
    server = serve(drive=paths[0])
    stillframe.save(weights(1), server.url(), 1)
    server.stop()
    server = serve("--drive", paths[1], "--copies", "2", drive=paths[0])
    eventually(lambda: list(paths[1].glob("label-0000000002.sf")))
    shutil.rmtree(paths[0])
    assert_same(stillframe.load(server.url()), weights(1))
