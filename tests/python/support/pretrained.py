"""Tiny transformers and PEFT models, and checks of a folder against save_pretrained()'s."""

import json
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from helpers import assert_same
from helpers import stillframe_command as command
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 33,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TOKENS = torch.tensor([[1, 5, 9, 20, 3]])


def llama(seed=0, **options):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))


def mixtral(seed=0):
    torch.manual_seed(seed)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=3))


def on_base(folder):
    """A Llama that knows where it came from, as an adapter needs."""
    if not Path(folder).exists():
        llama().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(str(folder))


def lora_config(**options):
    usual = {"r": 3, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | usual | options)


def lora(base, seed=0, **options):
    model = on_base(base)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, lora_config(**options))


def tokenizer(words=20):
    vocabulary = {f"w{number}": number for number in range(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="w0")


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def export(*arguments):
    return json.loads(command("export", *arguments, "--json").stdout)


def loaded(folder, **options):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        str(folder), output_loading_info=True, **options
    )
    assert not any(problems.values())
    return model


def _unordered(pairs):
    """PEFT lists its sets in any order."""
    return {
        key: sorted(value) if key == "target_modules" and value else value for key, value in pairs
    }


def contents(folder):
    """Each file's tensors or values. PEFT's model card is no part of the model."""
    found = {}
    for path in sorted(Path(folder).rglob("*.*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".safetensors":
            found[name] = dict(sorted(load_file(path).items()))
        elif path.suffix == ".json":
            found[name] = json.loads(path.read_text(), object_pairs_hook=_unordered)
        elif name != "README.md":
            found[name] = path.read_bytes()
    return found


def assert_as_saved(folder, *parts):
    """The same files, with the same contents, as save_pretrained() of the parts writes."""
    for part in parts:
        part.save_pretrained(f"{folder}-expected")
    assert_same(contents(folder), contents(f"{folder}-expected"))
