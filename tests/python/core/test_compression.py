import json

import pytest
import torch
from helpers import assert_same, flip_bit, stillframe_command, stored_file

import stillframe
from stillframe import Checkpointer

MIB = 2**20


def awkward(dtype, count):
    """Weights, with every kind of bit pattern among them: NaN payloads and denormals too."""
    values = (0.02 * torch.randn(count)).to(dtype)
    raw = values.view(torch.uint8)
    raw[: len(raw) // 100] = torch.randint(256, [len(raw) // 100], dtype=torch.uint8)
    raw[-16:] = torch.tensor([255] * 7 + [127, 1] + [0] * 7, dtype=torch.uint8)
    return values


@pytest.fixture(params=["directory", "raw drive", "mirror", "server"])
def anywhere(request, tmp_path, serve):
    if request.param == "raw drive":
        with open(tmp_path / "drive", "wb") as file:
            file.truncate(256 * MIB)
        stillframe_command("format", tmp_path / "drive")
        return f"{tmp_path}/drive/run"
    if request.param == "mirror":
        return f"mirror:{tmp_path}/a,{tmp_path}/b,{tmp_path}/c"
    return serve().url() if request.param == "server" else tmp_path / "run"


def test_every_bit_comes_back_from_every_kind_of_store(anywhere, tmp_path):
    torch.manual_seed(0)
    kinds = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn
    state = {str(dtype): awkward(dtype, MIB + 17) for dtype in kinds}
    state |= {"zeros": torch.zeros(3 * MIB + 1), "noise": torch.randint(2**62, [70001])}
    state["view"] = state["torch.bfloat16"][MIB // 2 - 3 :]
    with Checkpointer(anywhere, state, compress=True, staging_bytes="8 MiB") as ckpt:
        ckpt.save(1)
    (row,) = stillframe.snapshots(anywhere)
    assert ckpt.stats()["compressed"] and row.stored_bytes < 0.6 * row.bytes
    live = {name: torch.zeros_like(value) for name, value in state.items()}
    with Checkpointer(anywhere, live) as ckpt:
        ckpt.restore()
    assert_same(live, state)
    stillframe_command("verify", anywhere)
    stillframe_command("cp", anywhere, tmp_path / "copy")
    assert_same(stillframe.load(tmp_path / "copy"), state)


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.68), (torch.float32, 0.85)])
def test_the_files_shrink_as_much_as_the_listing_says(location, dtype, most):
    weights = (0.02 * torch.randn(4 * MIB)).to(dtype)
    stillframe.save(weights, location, compress=True)
    on_disk = sum(path.stat().st_size for path in location.iterdir())
    assert stillframe.snapshots(location)[0].stored_bytes <= on_disk <= most * weights.nbytes


def test_a_flipped_bit_in_a_packed_chunk_is_found(location, caplog):
    older, newer = torch.randn(2, MIB).bfloat16()
    stillframe.save(older, location, 1, compress=True)
    stillframe.save(newer, location, 2, compress=True)
    for bit in (0, 130, 200, 8 * MIB):
        flip_bit(stored_file(location, 2, "data"), bit)
        rows = json.loads(stillframe_command("verify", "--json", location, status=1).stdout)
        assert [row["status"] for row in rows] == ["ok", "damaged"]
        assert_same(stillframe.load(location), older.clone())
        flip_bit(stored_file(location, 2, "data"), bit)
    assert "passing over step 2" in caplog.text


def test_auto_does_not_compress_before_it_has_timed_a_warm_snapshot(location):
    state = {"weights": torch.randn(3 * MIB)}
    with Checkpointer(location, state, compress="auto") as ckpt:
        for step in (1, 2):
            state["weights"] += 1
            ckpt.save(step).wait()
            assert not ckpt.stats()["compressed"]
    assert [row.stored_bytes > row.bytes for row in stillframe.snapshots(location)] == [True, True]
