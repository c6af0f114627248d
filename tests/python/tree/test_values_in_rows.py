"""Large bytes and a scaler's numbers are stored as rows, and are plain values to every reader."""

import json
import os
import tracemalloc

import pytest
import torch
from helpers import assert_same, flip_bit, stillframe_command, stored_file
from rows import walk

import stillframe
from ranks import on_ranks
from stillframe import Checkpointer
from stillframe._tree import encode

LARGE = 2**16


def differences(location):
    found = stillframe_command("diff", "--json", location, "--step", 1, "--step", 2, status=1)
    return {row["path"]: row for row in json.loads(found.stdout)["differences"]}


def values():
    blob = os.urandom(LARGE)
    return {"bytes": blob, "twice": (blob, bytearray(blob)), "set": {blob}, "key": {blob: 1}}


@pytest.mark.parametrize("in_rows", [True, False], ids=["rows", "hex"])
def test_large_bytes_come_back_wherever_they_stand(location, in_rows, monkeypatch):
    if not in_rows:
        monkeypatch.setattr(encode, "_ROW_BYTES", 2**62)
    saved = {"held": values(), "array": bytearray(os.urandom(LARGE + 1))}
    assert len(walk(saved).rows) == 4 * in_rows
    with Checkpointer(location, saved) as ckpt:
        ckpt.save(1, {"blob": saved["held"]["bytes"]})
        expected = saved | {"array": saved["array"].copy()}
        saved["array"].clear()
    live = {"held": {}, "array": (array := bytearray())}
    with Checkpointer(location, live) as ckpt:
        ckpt.restore()
    assert live["array"] is array and ckpt.extra["blob"] == saved["held"]["bytes"]
    assert_same([live, stillframe.load(location)], [expected, expected])


def test_bytes_are_saved_with_no_copy_and_loaded_with_one(location):
    state = {"held": [os.urandom(2**24)]}
    stillframe.save(1, location.with_name("imports"))
    tracemalloc.start()
    try:
        with Checkpointer(location, state) as ckpt:
            ckpt.save(1)
        saving = tracemalloc.get_traced_memory()[1]
        assert stillframe.load(location) == state
        assert saving < 2**23 and tracemalloc.get_traced_memory()[1] < 2**24 + 2**23
    finally:
        tracemalloc.stop()


def test_damaged_bytes_give_way_to_the_snapshot_before(location):
    blobs = [os.urandom(LARGE) for _ in range(2)]
    for step, blob in enumerate(blobs, 1):
        stillframe.save({"held": [blob]}, location, step)
    flip_bit(stored_file(location, 2, "data"), 8 * LARGE // 2)
    with Checkpointer(location, live := {"held": []}) as ckpt:
        assert (ckpt.restore(), live["held"]) == (1, blobs[:1])


def test_diff_finds_changed_bytes_and_export_leaves_them_out(location, tmp_path):
    kept = {"kept": os.urandom(LARGE), "weight": torch.ones(2)}
    for step in (1, 2):
        changed = {"bytes": os.urandom(LARGE), "set": {os.urandom(LARGE)}}
        stillframe.save({"model": changed | kept}, location, step)
    assert differences(location).keys() == {"model/bytes", "model/set"}
    stillframe_command("export", location, file := tmp_path / "model.safetensors")
    assert file.stat().st_size < LARGE


def test_ranks_keep_their_own_bytes_and_only_equal_ones_go_to_more_ranks(location):
    common, *own = (os.urandom(LARGE) for _ in range(3))

    def resume(rank, skip=()):
        with Checkpointer(location, state := {"common": [], "own": []}) as ckpt:
            if not ckpt.restore(skip=skip):
                state["common"].append(common)
                state["own"].append(own[rank])
                ckpt.save(1)
        return state

    expected = [{"common": [common], "own": [blob]} for blob in own]
    assert on_ranks(2, resume) == on_ranks(2, resume) == expected
    with pytest.raises(stillframe.MismatchError, match="copied to another: own/0\\."):
        resume(0)
    assert resume(0, ["own"]) == {"common": [common], "own": []}


def scaler_after(steps):
    scaler, weight = torch.amp.GradScaler("cpu", 4.0, growth_interval=2), torch.ones(1)
    optim = torch.optim.SGD([weight.requires_grad_()])
    for _ in range(steps):
        scaler.scale(weight.sum()).backward()
        scaler.step(optim)
        scaler.update()
    return scaler


def test_a_scaler_is_stored_without_reading_its_tensors(location, monkeypatch):
    scaler = scaler_after(3)
    with monkeypatch.context() as patches:
        patches.setattr(torch.Tensor, "item", lambda _: pytest.fail("this waits for a GPU"))
        with Checkpointer(location, {"scaler": scaler}, every=2) as ckpt:
            assert [ckpt.step(n) for n in (1, 2, 3)] == [False, True, False]
    assert_same(stillframe.load(location)["scaler"], scaler.state_dict())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("in_rows", [True, False], ids=["rows", "numbers"])
def test_a_scaler_is_restored_from_either_form(location, steps, in_rows):
    saved, live = scaler_after(3), scaler_after(steps)
    stillframe.save({"scaler": saved if in_rows else saved.state_dict()}, location)
    with Checkpointer(location, {"scaler": live}) as ckpt:
        ckpt.restore()
    assert_same(live.state_dict(), saved.state_dict())


def test_a_scaler_that_saves_in_its_own_way_gets_numbers():
    class Halving(torch.amp.GradScaler):
        def state_dict(self):
            return {"half": super().state_dict()["scale"] / 2}

    scaler = Halving("cpu", 4.0)
    scaler.scale(torch.ones(1))
    assert walk({"scaler": scaler}).document["state"] == {"scaler": {"half": 2.0}}


def test_diff_compares_a_scalers_numbers_in_either_form(location):
    stillframe.save({"scaler": scaler_after(1).state_dict()}, location, 1)
    stillframe.save({"scaler": scaler_after(3)}, location, 2)
    assert differences(location).keys() == {"scaler/scale"}
