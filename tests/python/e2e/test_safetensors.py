"""Export and import, against the real safetensors library."""

import contextlib
import filecmp
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import Job, assert_same, copy_of, flip_bit, run, steps_in, stored_file
from helpers import stillframe_command as command
from pages import examples
from safetensors.torch import load_file, load_model, save_file, save_model
from settings import COMMAND, LONG, ROOT
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stillframe
from ranks import RankJob, on_ranks
from safetensors import safe_open

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float4_e2m1fn_x2 float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64
    complex64"""


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.safetensors"


@pytest.fixture
def source(tmp_path):
    save_file({"w": torch.arange(6.0)}, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def export(*arguments):
    return json.loads(command("export", *arguments, "--json").stdout)


def imported(path, location, *options, step=0):
    return json.loads(command("import", path, location, "--step", step, *options, "--json").stdout)


def refusal(*arguments):
    return command(*arguments, status=1).stderr


def assert_same_tensors(found, expected):
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def every_dtype():
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "void": torch.zeros(0, 3)}
    for name in DTYPES.split():
        dtype = getattr(torch, name)
        top = 2 if dtype == torch.bool else 256
        tensors[name] = torch.randint(top, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    return tensors


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(7, 4), "head": nn.Linear(4, 7)})
    model.head.weight = model.embed.weight
    return model


# ---- Export ----


def test_safetensors_reads_every_exported_dtype_and_each_is_aligned(location, out):
    tensors = every_dtype()
    stillframe.save({"model": tensors}, location)
    assert export(location, out)["tensor_count"] == len(tensors)
    assert_same_tensors(load_file(out), tensors)
    assert metadata_of(out) == {"format": "pt"}
    (length,) = struct.unpack("<Q", out.read_bytes()[:8])
    header = json.loads(out.read_bytes()[8 : 8 + length])
    for name, tensor in tensors.items():
        assert (length + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_views_come_out_row_major(location, out):
    base = torch.randn(300, 700)
    views = {
        "base": base,
        "same": base,
        "is.transposed": base.T,
        "sliced": base[3:200:7, 5::3],
        "row": base[9],
        "next.row": base[10],
        "square": base[:9, :9],
        "square.T": base[:9, :9].T,
        "expanded": torch.randn(5, 1).expand(2, 5, 3),
        "channels_last": torch.randn(4, 3, 5, 6).to(memory_format=torch.channels_last),
        "as_bytes": base.view(torch.uint8),
        "as.ints": base.view(torch.int32),
    }
    fortran = np.asfortranarray(np.arange(12).reshape(3, 4))
    stillframe.save(views | {"fortran": fortran}, location)
    assert export(location, out)["tied"] == {}
    assert_same_tensors(load_file(out), views | {"fortran": torch.from_numpy(fortran)})


def test_keys_and_steps_choose_what_is_exported(location, out):
    job = Job().train()
    state = job.state | {"nets": {"ema": [(torch.ones(1),), {"$odd/é": torch.ones(2)}]}}
    with stillframe.Checkpointer(location, state) as ckpt:
        first = copy_of(job.model)
        ckpt.save(1, tag="best")
        job.train()
        ckpt.save(2)

    report = export(location, out)
    assert (report["step"], report["key"], report["other_keys"]) == (2, "model", ["optim", "nets"])
    assert_same_tensors(load_file(out), copy_of(job.model))
    for choice in (["--step", 1], ["--tag", "best"]):
        export(location, out, *choice)
        assert_same_tensors(load_file(out), first)

    assert export(location, out, "--key", "optim")["not_tensors"] == ["param_groups"]
    assert_same(load_file(out)["state.4.exp_avg"], job.optim.state[job.model[3].weight]["exp_avg"])
    for key, names in {
        "nets/ema": {"0.0", "1.$odd/é"},
        "optim/state/0": {"step", "exp_avg", "exp_avg_sq"},
        "model/0.bias": {"0.bias"},
    }.items():
        export(location, out, "--key", key)
        assert set(load_file(out)) == names
    text = command("export", location, out, "--key", "").stdout
    assert "of the whole state" in text and "not tensors: optim.param_groups" in text
    assert {"model.0.weight", "nets.ema.0.0"} < set(load_file(out))
    assert 'no key "modle" (did you mean model?). It has model, optim, nets' in refusal(
        "export", location, out, "--key", "modle"
    )
    assert "no tensor to export" in refusal("export", location, out, "--key", "optim/param_groups")


@pytest.mark.parametrize(
    ("saved", "exported"),
    [
        ("module._orig_mod.a module._orig_mod.b._orig_mod.c", "a b.c"),
        ("_orig_mod.module.a _orig_mod.module.b", "a b"),
        ("module.a n_averaged my_orig_mod.b", "module.a n_averaged my_orig_mod.b"),
        ("model other", "model other"),
    ],
)
def test_wrappers_prefixes_are_dropped_and_no_other_name(location, out, saved, exported):
    stillframe.save({name: torch.ones(1) for name in saved.split()}, location)
    export(location, out)
    assert set(load_file(out)) == set(exported.split())


def test_two_tensors_never_share_a_name(location, out):
    stillframe.save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, location)
    assert "both be named a.b" in refusal("export", location, out)


def test_what_safetensors_cannot_hold_is_named(location, out):
    odd = {
        "wide": torch.ones(2, dtype=torch.complex128),
        "sparse": torch.eye(2).to_sparse(),
        "swapped": np.ones(2, ">f4"),
        "__metadata__": torch.ones(1),
    }
    stillframe.save({"w": torch.ones(1), "note": "text"} | odd, location)
    message = refusal("export", location, out)
    assert all(name in message for name in odd) and "wide (complex128)" in message
    assert not out.exists()
    report = export(location, out, "--skip-unsupported")
    assert (report["unsupported"], report["not_tensors"]) == (list(odd), ["note"])
    assert list(load_file(out)) == ["w"]


def test_a_c_programs_tensors_keep_their_names(location, out):
    run([ROOT / "build/plain/example", location, "100"])
    assert 'no entry "model"' in command("export", location, out).stdout
    assert_same(load_file(out), stillframe.load(location))


def test_shards_are_joined_and_every_ranks_names_are_there(location, out):
    def main(rank):
        job = RankJob("both").train()
        pair = DeviceMesh("cpu", [2, 3])
        tied = distribute_tensor(torch.arange(35.0).view(5, 7), pair, [Shard(1)])
        scalar = distribute_tensor(torch.tensor(4.0), pair, [Replicate()])
        odd = {"a": tied, "b.w": tied, "scalar": scalar, f"stage{rank}": torch.tensor(rank)}
        state = job.state | {
            "odd": odd | {"each": torch.tensor(rank)},
            "ragged": torch.ones(rank + 1),
        }
        with stillframe.Checkpointer(location, state) as ckpt:
            ckpt.save(1)
        return job.wholes(), job.own()

    wholes, own = on_ranks(4, main)[0]
    assert export(location, out)["ranks"] == 4
    expected = {name: tensor for name, tensor in (own | wholes).items() if "/" not in name}
    assert_same_tensors(load_file(out), expected)
    export(location, out, "--key", "optim")
    assert_same(load_file(out)["state.2.exp_avg"], wholes["2.weight/exp_avg"])
    assert export(location, out, "--key", "odd")["tied"] == {"b.w": "a"}
    stages = {f"stage{rank}": torch.tensor(rank) for rank in range(4)}
    others = {"a": torch.arange(35.0).view(5, 7), "scalar": torch.tensor(4.0)}
    assert_same_tensors(load_file(out), stages | others | {"each": torch.tensor(0)})
    assert "different shapes" in refusal("export", location, out, "--key", "ragged")


def test_damage_is_never_exported(location, out):
    for step in (1, 2):
        stillframe.save({"w": torch.full([1000], step)}, location, step)
    flip_bit(stored_file(location, 2, "data"), 99)
    out.write_text("old")
    assert "step 2 is damaged" in refusal("export", location, out, "--step", 2)
    assert [path.read_text() for path in out.parent.iterdir()] == ["old"]
    result = command("export", location, out)
    assert "passing over step 2" in result.stderr and result.stdout.startswith("step 1: ")
    assert_same(load_file(out), {"w": torch.full([1000], 1)})


def test_an_export_that_is_killed_or_misdirected_leaves_nothing(location, out):
    stillframe.save({"w": torch.ones(10_000)}, location)
    # Not through Python's launcher, which has SIGXFSZ ignored.
    program = Path(stillframe.__file__).with_name("stillframe")
    run(["prlimit", "--fsize=9000", "--core=0", program, "export", location, out], -signal.SIGXFSZ)
    out.symlink_to("elsewhere")
    assert "a link or a device" in refusal("export", location, out)
    out.unlink()
    assert "No such file" in refusal("export", location, out.parent / "absent/model.safetensors")
    assert not list(out.parent.iterdir())


# ---- Import ----


@pytest.mark.parametrize(
    "metadata", [None, {}, {"$tensor": "0", "é\n": '"\0', "format": "module.bool"}]
)
def test_a_file_survives_import_and_export(location, source, out, metadata):
    tensors = {f"module.{name}": tensor for name, tensor in every_dtype().items()}
    tensors |= {'module._orig_mod.$a/"é\n': torch.ones(1)}
    save_file(tensors, source, metadata)
    assert imported(source, location, step=7)["tensor_count"] == len(tensors)
    assert_same_tensors(stillframe.load(location, 7)["model"], tensors)
    export(location, out)
    assert_same_tensors(load_file(out), tensors)
    assert metadata_of(out) == metadata


@pytest.mark.parametrize("key", ["", "$ema", "nets/ema"])
def test_the_key_says_where_the_tensors_go(location, source, out, key):
    imported(source, location, "--key", key)
    state = stillframe.load(location)
    for part in filter(None, key.split("/")):
        state = state[part]
    assert_same(state, load_file(source))
    export(location, out, "--key", key)
    assert out.read_bytes() == source.read_bytes()


def test_tied_weights_are_written_once_and_come_back_tied(location, tmp_path, source, out):
    model = tied_model(0)
    stillframe.save({"model": model}, location)
    assert export(location, out)["tied"] == {"head.weight": "embed.weight"}
    assert set(load_file(out)) == {"embed.weight", "head.bias"}
    other = tied_model(1)
    load_model(other, out)
    assert_same(copy_of(other), copy_of(model))

    save_model(model, source)
    assert imported(source, tmp_path / "back")["tied"] == {"head.weight": "embed.weight"}
    state = stillframe.load(tmp_path / "back")["model"]
    assert_same_tensors(state, copy_of(model))
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    export(tmp_path / "back", out)
    assert out.read_bytes() == source.read_bytes()


def test_a_job_starts_from_a_file_that_leaves_out_a_tied_weight(tmp_path, source, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted = copy_of(tied_model(0))
    save_file({name: wanted[name] for name in ("embed.weight", "head.bias")}, source)
    imported(source, "checkpoints/pretrained")
    model = tied_model(1)
    exec(examples("exchange")[0], {"model": model, "optim": torch.optim.SGD(model.parameters())})
    assert_same(copy_of(model), wanted)

    model.head.weight = nn.Parameter(torch.zeros(7, 4))
    with (
        stillframe.Checkpointer("checkpoints/pretrained", {"model": model}) as ckpt,
        pytest.raises(stillframe.MismatchError, match=r"head\.weight is not in the snapshot"),
    ):
        ckpt.restore()


@pytest.fixture
def index(tmp_path):
    (tmp_path / "shards").mkdir()
    files = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, file in files.items():
        save_file({name: torch.full([3], ord(name))}, tmp_path / "shards" / file, {"by": name})
    path = tmp_path / "shards/model.safetensors.index.json"
    path.write_text(json.dumps({"weight_map": files}))
    return path


def test_shards_are_imported_by_their_index_or_their_folder(location, index):
    for step, path in enumerate([index, index.parent]):
        assert "metadata of" in command("import", path, location, "--step", step).stderr
        expected = {name: torch.full([3], ord(name)) for name in "ab"}
        assert_same(stillframe.load(location, step), {"model": expected})
    (index.parent / "model.safetensors").touch()
    assert "has both" in refusal("import", index.parent, location, "--step", 2)
    (index.parent / "model.safetensors").unlink()
    index.unlink()
    assert "not a shard" in refusal("import", index.parent, location, "--step", 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": "../in.safetensors"}, "not a file in its folder"),
        ({"w": "x/../../in.safetensors"}, "not a file in its folder"),
        ({"w": "SOURCE"}, "not a file in its folder"),
        ({"w": 3}, "not a file in its folder"),
        ({"w": "absent.safetensors"}, "No such file"),
        ({"w": "model-00001-of-00002.safetensors"}, "which lacks it"),
        (
            {"a": "model-00002-of-00002.safetensors", "w": "./model-00001-of-00002.safetensors"},
            "does not put there",
        ),
    ],
)
def test_a_wrong_index_is_refused(location, index, source, change, message):
    files = json.loads(index.read_text())["weight_map"] | change
    index.write_text(json.dumps({"weight_map": files}).replace("SOURCE", str(source)))
    assert message in refusal("import", index, location, "--step", 0)
    assert not location.exists()


def test_what_is_no_safetensors_file_is_refused_with_the_cause(location, source):
    def message():
        return refusal("import", source, location, "--step", 0)

    whole = source.read_bytes()
    for content, words in {
        b"": "too few for a header",
        whole[:20]: "the file is shorter",
        whole[:-1]: "cut short",
        b"version https://git-lfs.example/spec/v1\n": "git lfs pull",
        b"epoch,loss\n1,0.5\n": "it is not a safetensors file",
        b'{"a":   {"b": 1}}': "it is not a safetensors file",
        b"\x93NUMPY\x01\x00v\x00{'descr': '<f4'}": "it is not a safetensors file",
    }.items():
        source.write_bytes(content)
        assert words in message() and source.name in message()
    torch.save({}, source)
    assert "torch.save" in message()
    source.unlink()
    os.mkfifo(source)
    assert "not a regular file" in message()
    assert not location.exists()


@pytest.mark.parametrize("name", ["model.pt", "model.pth", "pytorch_model.bin", "last.ckpt"])
def test_export_refuses_a_name_of_torch_save_and_leaves_its_file(location, tmp_path, name):
    stillframe.save({"model": {"w": torch.ones(2)}}, location)
    (tmp_path / name).write_text("mine")
    assert "End the name in .safetensors" in refusal("export", location, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_that_is_cut_short_during_its_import_is_named_and_not_stored(location, source):
    size = 2**30
    header = json.dumps({"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    source.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(source, source.stat().st_size + size)
    arguments = [COMMAND, "import", source, location, "--step", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as importing:
        while importing.poll() is None and not location.exists():
            time.sleep(0.001)
        os.truncate(source, 0)
        (line,) = importing.stderr.readlines()
    assert importing.returncode == 1
    assert f"cannot import {source}: it was cut short" in line
    assert stillframe.snapshots(location) == []
    save_file({"x": torch.ones(2)}, source)
    imported(source, location)


def test_an_import_displaces_no_snapshot(location, tmp_path, source):
    assert "--step N" in command("import", source, location, status=2).stderr
    assert "cannot use the key" in refusal("import", source, location, "--step", 1, "--key", "a//b")
    imported(source, location, step=5)
    assert "already has step 5" in refusal("import", source, location, "--step", 5)
    with stillframe.Checkpointer(tmp_path / "job", {"log": []}) as ckpt:
        ckpt.save(1).wait()
        assert "a job's snapshots" in refusal("import", source, tmp_path / "job", "--step", 9)
        ckpt.save(2)
    assert (steps_in(location), steps_in(tmp_path / "job")) == ([5], [1, 2])


def test_both_reach_a_server(serve, source, out):
    location = serve().url()
    imported(source, location)
    export(location, out)
    assert out.read_bytes() == source.read_bytes()


# ---- Size ----


def on_a_terminal(*arguments):
    """The command's peak memory, and what it drew. A small parent keeps its own out of that."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    ours, theirs = pty.openpty()
    words = [sys.executable, "-S", "-c", code, COMMAND, *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError):  # how a terminal ends
            while part := os.read(ours, 4096):
                drawn += part
        os.close(ours)
        output = process.stdout.read()
    assert process.returncode == 0, drawn
    return int(output.split()[-1]), drawn


def test_a_tensor_larger_than_the_memory_bound_goes_through(location, source, out):
    size = (2048 if LONG else 320) * 2**20
    tensor = torch.arange(size // 4, dtype=torch.int32)
    save_file({"w": tensor}, source)
    del tensor
    try:
        peak, drawn = on_a_terminal("import", source, location, "--step", 0)
        assert b"importing [" in drawn
        # How many of the input's pages are mapped at once depends on when a thread gets to run.
        assert peak < (size / 4 if LONG else size)
        peak, drawn = on_a_terminal("export", location, out)
        assert b"exporting [" in drawn and peak < 128 * 2**20
        assert filecmp.cmp(source, out, shallow=False)
    finally:
        shutil.rmtree(source.parent)


# ---- Other formats, as the docs move them in ----


def test_a_torch_save_checkpoint_moves_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, new = Job().train(3), Job(seed=1)
    torch.save(copy_of(old.state) | {"step": 3}, "checkpoint.pt")
    exec(examples("exchange")[1], {})
    with stillframe.Checkpointer("checkpoints/run1", new.state) as ckpt:
        assert ckpt.restore() == 3
    assert_same(copy_of(new.state), copy_of(old.state))


def test_a_sharded_dcp_checkpoint_moves_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def main(rank):
        old, between, new = RankJob("fsdp").train(3), RankJob("fsdp", 1), RankJob("fsdp", 2)
        model_state, optim_state = get_state_dict(old.model, old.optim)
        state = {"model": model_state, "optim": optim_state, "step": 3}
        dcp.save(state, checkpoint_id="old-checkpoint")
        dist.barrier()
        exec(examples("exchange")[2], dict(between.state))
        with stillframe.Checkpointer("checkpoints/run1", new.state) as ckpt:
            assert ckpt.restore() == 3
        assert_same_tensors(new.wholes(), old.wholes())

    on_ranks(2, main)


def test_transformers_loads_an_export_and_a_checkpointer_what_transformers_saved(tmp_path, out):
    import transformers

    kind = transformers.GPT2LMHeadModel
    if LONG:
        model = kind.from_pretrained("distilbert/distilgpt2")
    else:
        model = kind(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2))
    stillframe.save({"model": torch.compile(model)}, tmp_path / "run")
    model.config.save_pretrained(out.parent)
    assert export(tmp_path / "run", out)["tied"] == {"lm_head.weight": "transformer.wte.weight"}
    loaded, problems = kind.from_pretrained(out.parent, output_loading_info=True)
    assert not any(problems.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(copy_of(loaded), copy_of(model))

    model.save_pretrained(tmp_path / "shards", max_shard_size="100MB" if LONG else "20KB")
    assert imported(tmp_path / "shards", tmp_path / "back")["file_count"] > 1
    blank = kind(model.config)
    with stillframe.Checkpointer(tmp_path / "back", {"model": blank}) as ckpt:
        ckpt.restore()
    assert_same(copy_of(blank), copy_of(model))
