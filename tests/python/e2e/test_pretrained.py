"""A model's folder, out and in, against the real transformers and PEFT."""

import importlib
import json
import os
import re
import shutil
import signal
import subprocess
from itertools import pairwise
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from helpers import assert_same, copy_of, run
from helpers import stillframe_command as command
from pretrained import (
    SIZES,
    assert_as_saved,
    contents,
    export,
    llama,
    loaded,
    logits,
    lora,
    lora_config,
    mixtral,
    on_base,
    tokenizer,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stillframe
from ranks import on_ranks

PROGRAM = Path(stillframe.__file__).with_name("stillframe")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def base(tmp_path):
    on_base(tmp_path / "base")
    return tmp_path / "base"


def snapshot(location, state, step=1):
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.save(step)


def start(model, location):
    with stillframe.Checkpointer(f"{location}-new", {"model": model}) as ckpt:
        assert ckpt.start_from(location, keys=["model"]) == 0


def refusal(*arguments):
    return command(*arguments, status=1).stderr


def weights_in(folder):
    found = {
        name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()
    }
    return dict(sorted(found.items()))


def bytes_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


# ---- Export ----


@pytest.mark.parametrize("build", [llama, mixtral, lambda: llama(tie_word_embeddings=True)])
def test_a_folder_is_what_save_pretrained_writes(location, out, build):
    model, words = build(), tokenizer()
    words.chat_template = "{{ messages }}"
    model.generation_config.max_new_tokens = 7
    snapshot(location, {"model": model, "tokenizer": words})
    assert model.config.architectures is None
    assert list(stillframe.load(location)) == ["model"]
    export(location, out)
    assert_as_saved(out, model, words)
    assert_same(logits(loaded(out)), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(out)("w3 w7").input_ids == [3, 7]


def adapters(base):
    yield lora(base, modules_to_save=["lm_head"], use_dora=True)
    yield lora(base, target_modules=["embed_tokens", "q_proj"], task_type=None)
    several = lora(base)
    several.add_adapter("other one", lora_config(r=2, modules_to_save=["norm"]))
    yield several
    resized = on_base(base)
    resized.resize_token_embeddings(40, mean_resizing=False)
    yield peft.get_peft_model(resized, lora_config())
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    yield peft.get_peft_model(on_base(base), prompt)
    own = on_base(base)
    own.add_adapter(lora_config())
    yield own


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters_are_what_peft_writes(tmp_path, base):
    for number, model in enumerate(adapters(base)):
        snapshot(tmp_path / f"run{number}", {"model": model})
        export(tmp_path / f"run{number}", tmp_path / f"out{number}", "--max-shard-size", 100)
        assert_as_saved(tmp_path / f"out{number}", model)


def test_a_lora_export_loads_as_the_fine_tune_or_is_refused(location, tmp_path, out, base):
    model = lora(base)
    snapshot(location, {"model": model, "bare": model.get_base_model()})
    assert not torch.equal(logits(model), logits(on_base(base)))
    for key in ("model", "bare"):
        export(location, out, "--key", key)
        assert_same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(out)), logits(model))
        assert_same(logits(loaded(out)), logits(model))
    for name in ("model.safetensors", "adapter_model.safetensors"):
        assert "Name a folder" in refusal("export", location, tmp_path / name)
    export(location, tmp_path / "state.safetensors")
    assert load_file(tmp_path / "state.safetensors").keys() == model.state_dict().keys()
    stillframe.save({"model": model.state_dict()}, tmp_path / "bare")
    assert "no adapter config" in refusal("export", tmp_path / "bare", f"{tmp_path}/none/")


@pytest.mark.parametrize("trained", ["norm.weight", "statistics.running_mean"])
def test_an_adapter_is_refused_once_its_base_is_trained_too(location, out, base, caplog, trained):
    model = lora(base).eval()
    inner = model.get_base_model().model
    inner.statistics = nn.BatchNorm1d(3, affine=False).eval()
    set_trained = inner.norm.requires_grad_ if trained == "norm.weight" else inner.statistics.train
    with stillframe.Checkpointer(location, {"model": model}, keep=None) as ckpt:
        for step in (1, 2, 3):
            set_trained(step == 2)
            ckpt.save(step).wait()
    assert caplog.text.count("will not write model as a folder") == 1
    export(location, out, "--step", 1)
    for step in (2, 3):
        said = refusal("export", location, out, "--step", step)
        assert f"trains base_model.model.model.{trained}" in said and "modules_to_save" in said


def test_two_ranks_export_the_whole_model_and_start_from_its_folder(tmp_path, base):
    builds = {
        "llama": lambda seed: llama(seed, tie_word_embeddings=True),
        "mixtral": mixtral,
        "lora": lambda seed: lora(base, seed, modules_to_save=["lm_head"]),
    }
    words, wraps = tokenizer(), {"fsdp": sharded, "ddp": nn.parallel.DistributedDataParallel}
    for name, build in builds.items():
        build(0).save_pretrained(tmp_path / name)
        command("import", tmp_path / name, tmp_path / f"{name}-in", "--step", 0)

    def main(rank):
        for name, build in builds.items():
            for kind, wrap in wraps.items():
                state = {"model": wrap(build(1)), "tokenizer": words}
                with stillframe.Checkpointer(tmp_path / f"{name}-{kind}", state) as ckpt:
                    ckpt.start_from(tmp_path / f"{name}-in", keys=["model"])
                    ckpt.save(1)
                with stillframe.Checkpointer(tmp_path / f"{name}-{kind}", state) as ckpt:
                    assert ckpt.restore() == 1

    on_ranks(2, main)
    for name, build in builds.items():
        for kind in wraps:
            out = tmp_path / f"{name}-{kind}-out"
            assert export(tmp_path / f"{name}-{kind}", out)["ranks"] == 2
            assert_as_saved(out, build(0), words)
            assert_same(logits(loaded(out)), logits(build(0)))
            files = (tmp_path / f"{name}-{kind}").glob("*.data.sf")
            assert sum(path.read_bytes().count(b'"w19"') for path in files) == 1


def test_a_model_is_found_inside_wrappers_and_chosen_by_its_key(location, tmp_path, out):
    model, holder = mixtral(), nn.Module()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1])
    holder.net, holder.head, holder.words = torch.compile(model), nn.Linear(2, 2), tokenizer()
    pair = nn.ModuleDict({"student": llama(1), "teacher": llama(2)})
    snapshot(location, {"model": torch.compile(holder), "pair": pair})
    assert export(location, out)["outside"] == ["head.weight", "head.bias"]
    assert_as_saved(out, mixtral(), holder.words)
    assert "pair/student, pair/teacher" in refusal("export", location, out, "--key", "pair")
    export(location, tmp_path / "teacher", "--key", "pair/teacher")
    assert_as_saved(tmp_path / "teacher", pair.teacher)

    stillframe.save({"model": nn.Linear(2, 2), "teacher": llama()}, tmp_path / "other")
    assert export(tmp_path / "other", f"{tmp_path}/plain/")["files"] == ["model.safetensors"]
    assert list(weights_in(tmp_path / "plain")) == ["bias", "weight"]


def test_a_model_with_its_own_code_brings_that(location, tmp_path, out, monkeypatch):
    (tmp_path / "own_llama.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
        "OwnConfig.register_for_auto_class()\n"
        "OwnModel.register_for_auto_class('AutoModelForCausalLM')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("own_llama")
    stillframe.save({"model": (model := own.OwnModel(own.OwnConfig(**SIZES)))}, location)
    assert "own_llama.py" in export(location, out)["files"]
    assert_as_saved(out, model)


def test_the_files_are_made_once_and_follow_each_change(location, tmp_path, monkeypatch):
    model, words, saves = llama(tie_word_embeddings=True), tokenizer(), []
    save = type(words).save_pretrained
    monkeypatch.setattr(type(words), "save_pretrained", lambda *a: saves.append(save(*a)))
    backend = words.backend_tokenizer
    ending = tokenizers.processors.TemplateProcessing("$A w2", special_tokens=[("w2", 2)])
    changes = [
        lambda: words.add_tokens(["new"]),
        lambda: model.resize_token_embeddings(41, mean_resizing=False),
        lambda: setattr(model.config, "rms_norm_eps", 0.5),
        lambda: setattr(model.generation_config, "max_new_tokens", 3),
        lambda: setattr(words, "pad_token", "w1"),
        lambda: setattr(backend, "normalizer", tokenizers.normalizers.Strip()),
        lambda: setattr(backend.normalizer, "left", False),
        lambda: setattr(backend, "pre_tokenizer", tokenizers.pre_tokenizers.Digits()),
        lambda: setattr(backend, "post_processor", ending),
        lambda: setattr(backend, "decoder", tokenizers.decoders.Fuse()),
        lambda: setattr(model.lm_head, "weight", nn.Parameter(model.lm_head.weight + 1)),
        lambda: model.to(torch.bfloat16),
    ]
    with stillframe.Checkpointer(location, {"model": model, "tokenizer": words}) as ckpt:
        for step in range(3):
            words("w1 w2")
            ckpt.save(step)
        assert len(saves) == 1
        for step, change in enumerate(changes, 3):
            change()
            ckpt.save(step).wait()
            export(location, tmp_path / f"out{step}")
            assert_as_saved(tmp_path / f"out{step}", model, words)


def test_files_never_stop_a_snapshot_or_a_resume(location, out, monkeypatch, caplog):
    stillframe.save({"model": llama(1).state_dict()}, location, 1)
    model, words = llama(), tokenizer()
    model.config.unwritable = object()
    monkeypatch.setattr(type(words), "save_pretrained", lambda *_: 1 / 0)
    with stillframe.Checkpointer(location, {"model": model, "tokenizer": words}) as ckpt:
        assert ckpt.restore() == 1
        ckpt.save(2)
        ckpt.save(3).wait()
        assert "not JSON serializable" in refusal("export", location, out)
        del model.config.unwritable
        ckpt.save(4)
    assert caplog.text.count("as a folder") == caplog.text.count("ZeroDivisionError") == 1
    export(location, out)
    assert_as_saved(out, llama(1))


def test_shards_have_an_index_and_replace_only_the_old_model(location, out):
    stillframe.save({"model": mixtral()}, location)
    out.mkdir()
    own = {"notes.txt": b"mine", "model-best.safetensors": b""}
    for name, content in own.items():
        (out / name).write_bytes(content)
    for size in ("2KB", "5 kB", "1GB", "3000"):
        files = export(location, out, "--max-shard-size", size)["files"]
        assert {name: data for name, data in bytes_in(out).items() if name not in files} == own
        assert ("model.safetensors" in files) == (size == "1GB")
        assert_same(logits(loaded(out)), logits(mixtral()))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {name: load_file(out / name) for name in files if name.endswith(".safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert max(sizes) <= 3000 < min(map(sum, pairwise(sizes)))
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    assert index["metadata"] == {
        "total_parameters": mixtral().num_parameters(),
        "total_size": sum(sizes),
    }


@pytest.mark.parametrize("name", ["adapter_config.json", "pytorch_model.bin", "added_tokens.json"])
def test_a_file_that_would_load_with_the_model_is_refused_and_kept(location, out, name):
    stillframe.save({"model": llama(), "tokenizer": tokenizer()}, location)
    out.mkdir()
    (out / name).write_text("{}")
    assert f"holds {name}" in refusal("export", location, out)
    assert bytes_in(out) == {name: b"{}"}


def test_a_killed_export_leaves_the_old_folder(location, out):
    stillframe.save({"model": llama()}, location, 1)
    export(location, out, "--max-shard-size", "2KB")
    before = bytes_in(out)
    stillframe.save({"model": llama(vocab_size=999)}, location, 2)
    run(["prlimit", "--fsize=9000", "--core=0", PROGRAM, "export", location, out], -signal.SIGXFSZ)
    assert bytes_in(out) == before


def test_an_export_of_two_ranks_outlasts_their_pruning(location, out):
    def main(rank):
        snapshot(location, {"model": sharded(llama(vocab_size=40_000))})

    on_ranks(2, main)
    job = next(filter(None, (_stopped_while_writing(location, out) for _ in range(100))))
    shutil.rmtree(location)
    job.send_signal(signal.SIGCONT)
    assert job.wait(60) == 0
    assert_same(logits(loaded(out)), logits(llama(vocab_size=40_000)))


def _stopped_while_writing(location, out):
    """An export that has opened its snapshot, or None if it was through before that was seen."""
    job = subprocess.Popen([PROGRAM, "export", location, out, "--max-shard-size", "1"])
    while job.poll() is None:
        if str(out) in _open_files(job.pid):
            job.send_signal(signal.SIGSTOP)
            return job
    return None


def _open_files(process):
    try:
        return [os.readlink(path) for path in Path(f"/proc/{process}/fd").iterdir()]
    except OSError:
        return []


# ---- --dtype ----


def test_conversions_round_as_pytorch_does(location, tmp_path):
    seeded = torch.Generator().manual_seed(0)
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    singles = torch.randint(-(2**31), 2**31, (200_000,), generator=seeded).to(torch.int32)
    # Ties for each of the two narrow formats, and the numbers just beside them.
    ties = [
        (singles[:9000] & -step * 2 | step) + by for step in (2**12, 2**15) for by in (-1, 0, 1)
    ]
    state = {
        "f16": halves.view(torch.float16),
        "bf16": halves.view(torch.bfloat16),
        "f32": torch.cat([singles, *ties]).view(torch.float32),
        "f64": torch.randn(300, 7, dtype=torch.float64, generator=seeded).t(),
        "edges": torch.tensor([65519.99, 2.0**-25, 1.5 * 2.0**-24, -0.0, -torch.inf]),
    }
    others = {"count": torch.arange(3), "scaled": torch.ones(3).to(torch.float8_e4m3fn)}
    spellings = {torch.bfloat16: "BF16", torch.float16: " half", torch.float32: "torch.float32"}
    for step, (dtype, typed) in enumerate(spellings.items()):
        fitting = {
            n: t.masked_fill(t.to(dtype).isinf() & t.isfinite(), 0) for n, t in state.items()
        }
        stillframe.save(fitting | others, location, step)
        export(location, tmp_path / "out.safetensors", "--dtype", typed)
        found = load_file(tmp_path / "out.safetensors")
        assert_same({name: found[name] for name in others}, others)
        for name, tensor in fitting.items():
            nans = tensor.isnan()
            assert torch.equal(found[name].isnan(), nans)
            assert_same(found[name][~nans], tensor.to(dtype)[~nans], name)
    assert "bf16, fp16 or fp32" in refusal("export", location, tmp_path / "x", "--dtype", "int8")


def test_a_converted_folder_says_its_dtype_and_an_overflow_is_refused(location, out):
    model = mixtral()
    model.config.limit = float("inf")
    model.lm_head.weight.data[3, 3] = 65520
    stillframe.save({"model": model}, location)
    export(location, out, "--dtype", "bf16")
    before = bytes_in(out)
    said = refusal("export", location, out, "--dtype", "fp16")
    assert "lm_head.weight holds a value that is too large for float16" in said
    assert bytes_in(out) == before
    assert_as_saved(out, model.to(torch.bfloat16))


def test_what_the_model_keeps_in_float32_is_not_converted(location, tmp_path, out):
    def wide(*arguments):
        export(location, *arguments)
        found = weights_in(out) if arguments[0] == out else load_file(arguments[0])
        return sorted(name for name, tensor in found.items() if tensor.dtype == torch.float32)

    model, file = mixtral(), tmp_path / "file.safetensors"
    model._keep_in_fp32_modules = ["lm_head", "wo"]  # The second is T5's, and is in "network".
    model._keep_in_fp32_modules_strict = ["0.*experts"]
    stillframe.save({"model": nn.ModuleDict({"network": model})}, location)
    experts = wide(out, "--dtype", "bf16")
    assert experts == [name for name in weights_in(out) if re.search(r"layers\.0.*experts", name)]
    assert experts and wide(out, "--dtype", "fp16") == ["lm_head.weight", *experts]
    kept = sorted(name for name in model.state_dict() if re.search("lm_head|0.*experts", name))
    assert wide(file, "--dtype", "fp16") == [f"network.{name}" for name in kept]
    assert wide(file, "--dtype", "fp16", "--key", "") == [f"model.network.{name}" for name in kept]


def test_an_import_is_not_narrowed_since_it_does_not_say_what_stays_in_float32(location, tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "folder")
    command("import", tmp_path / "folder", location, "--step", 0)
    for name in ("out/", "file.safetensors"):
        said = refusal("export", location, f"{tmp_path}/{name}", "--dtype", "fp16")
        assert "Leave out --dtype" in said and not (tmp_path / name).exists()
        for dtype in ("bf16", "fp32"):
            export(location, f"{tmp_path}/{name}", "--dtype", dtype)


# ---- Other conversions of transformers 5 ----


def converted_by(
    *operations, sources="gate_up.weight", targets=("gate_proj.weight", "up_proj.weight")
):
    """A Llama as if from_pretrained() had converted its weights like this."""
    loading = pytest.importorskip("transformers.core_model_loading")
    steps = [getattr(loading, name)(*arguments) for name, *arguments in operations]

    def build(seed):
        model = llama(seed)
        model._weight_conversions = [loading.WeightConverter(sources, list(targets), steps)]
        return model

    return build


def test_joined_and_transposed_weights_go_out_and_come_in(tmp_path):
    square = {"sources": "o_proj.weight", "targets": ["o_proj.weight"]}
    builds = [
        converted_by(("Chunk", 0)),
        converted_by(("Transpose", 0, 1), ("Chunk", 1)),
        converted_by(("Transpose", 0, 1), **square),
    ]
    for number, build in enumerate(builds):
        run_folder, out = tmp_path / f"run{number}", tmp_path / f"out{number}"
        stillframe.save({"model": build(0)}, run_folder)
        export(run_folder, out)
        assert_as_saved(out, build(0))
        command("import", out, tmp_path / f"in{number}", "--step", 0)
        with stillframe.Checkpointer(
            tmp_path / f"in{number}", {"model": (new := build(1))}
        ) as ckpt:
            ckpt.restore()
        assert_same(copy_of(new), copy_of(build(0)))


def test_a_conversion_that_cannot_be_carried_out_is_refused_both_ways(location, tmp_path, out):
    model = converted_by(("Interleave", 0), sources="o_proj.weight", targets=["o_proj.weight"])(0)
    stillframe.save({"model": model}, location)
    assert "o_proj.weight than cut, join" in refusal("export", location, out)
    model.save_pretrained(out)
    command("import", out, tmp_path / "in", "--step", 0)
    with pytest.raises(stillframe.MismatchError, match="from_pretrained"):
        start(model, tmp_path / "in")


# ---- Import ----


@pytest.mark.parametrize("kind", ["llama", "mixtral", "lora"])
def test_a_folder_is_started_from_and_comes_back(location, tmp_path, out, base, kind):
    build = {"llama": llama, "mixtral": mixtral, "lora": lambda seed: lora(base, seed)}[kind]
    folder, words = tmp_path / "folder", tokenizer()
    words.chat_template = {"default": "{{ a }}", "tools": "{{ b }}"}
    build(0).save_pretrained(folder)
    words.save_pretrained(folder)
    (folder / "empty.txt").touch()
    expected = contents(folder)
    (folder / "training_args.bin").write_bytes(b"a pickle")
    command("import", folder, location, "--step", 0)
    model = build(1)
    start(model, location)
    assert_same(logits(model), logits(build(0)))
    export(location, out)
    assert_same(contents(out), expected)


def test_a_folder_of_another_shape_is_refused(location, tmp_path, out, base):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=2)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "experts")
    lora(base, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    for name, model in (("experts", mixtral()), ("adapter", lora(base))):
        command("import", tmp_path / name, tmp_path / f"{name}-in", "--step", 0)
        before = copy_of(model)
        with pytest.raises(stillframe.MismatchError):
            start(model, tmp_path / f"{name}-in")
        assert_same(copy_of(model), before)


def test_an_adapter_with_other_settings_is_refused(location, out, base):
    lora(base, lora_alpha=64).save_pretrained(out)
    command("import", out, location, "--step", 0)
    changes = {
        "lora_alpha": 8,
        "use_rslora": True,
        "use_dora": True,
        "alpha_pattern": {"q_proj": 2},
    }
    for name, value in changes.items():
        model = lora(base, 1, **{"lora_alpha": 64, name: value})
        before = copy_of(model)
        with pytest.raises(stillframe.MismatchError, match=f"{name} is {value} here, and "):
            start(model, location)
        assert_same(copy_of(model), before)
    start(model := lora(base, 1, lora_alpha=64.0, lora_dropout=0.1), location)
    assert_same(logits(model), logits(lora(base, lora_alpha=64)))


def test_a_config_with_other_numbers_gets_a_warning(location, base, caplog):
    command("import", base, location, "--step", 0)
    start(llama(1), location)
    assert "config.json" not in caplog.text
    start(llama(1, rms_norm_eps=0.5), location)
    assert "rms_norm_eps is 0.5 here, and 1e-06 in the snapshot" in caplog.text


def test_what_from_pretrained_ignores_is_left_out(location, base):
    old = {"model.old_mask": torch.ones(2), "model.layers.0.rotary_emb.inv_freq": torch.ones(2)}
    save_file(weights_in(base) | old, base / "model.safetensors")
    command("import", base, location, "--step", 0)
    model = llama(1)
    with pytest.raises(stillframe.MismatchError, match="old_mask"):
        start(model, location)
    model._keys_to_ignore_on_load_unexpected = [r"old_m\w+", "lm_head"]
    start(model, location)
    assert_same(logits(model), logits(llama()))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_copies_of_a_tied_weight_are_taken_if_they_are_equal(location, tmp_path, out):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "tied")

    def build(seed):
        model = on_base(tmp_path / "tied")
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return peft.get_peft_model(model, lora_config())

    build(0).save_pretrained(out)
    command("import", out, location, "--step", 0)
    start(model := build(1), location)
    assert_same(logits(model), logits(build(0)))
    weights = {n: t.clone() for n, t in weights_in(out).items()}
    weights["base_model.model.lm_head.weight"][-1, -1] += 1
    save_file(weights, out / "adapter_model.safetensors")
    command("import", out, tmp_path / "unequal", "--step", 0)
    with pytest.raises(stillframe.MismatchError, match="is tied to"):
        start(model, tmp_path / "unequal")
