"""Works out which tensors save_pretrained() would write, and what each is made of.

It reads no weight, calls no collective and reaches no network, so one rank can do it alone.
"""

import importlib
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stillframe._arrays.torch.pretrained.models import (
    NotExportableError,
    adapters_of,
    bare,
    is_peft,
    ties_of,
)
from stillframe._arrays.torch.pretrained.tracing import Described, Tracer, sources_of

MODEL, ADAPTER = "model", "adapter_model"


def plan_of(model: Any, described: Described) -> dict[str, Any]:
    """`described` has the names of the model's own state_dict(), and the plan has them bare."""
    if adapters := adapters_of(model, described):
        weights = {
            folder + ADAPTER: _adapter_weights(model, adapter, described)
            for adapter, folder in adapters.items()
        }
    else:
        weights = {MODEL: _model_weights(model, described)}
    used = {name for file in weights.values() for how in file.values() for name in sources_of(how)}
    left_out = [name for name in map(bare, described) if name not in used]
    return {"weights": weights, "left_out": left_out}


# ---- transformers ----


def _model_weights(model: Any, described: Described) -> dict[str, Any]:
    if getattr(model, "hf_quantizer", None):
        raise NotExportableError("it is quantised")
    tracer = Tracer({bare(name): facts for name, facts in described.items()})
    dropped = {*(model._keys_to_ignore_on_save or ()), *_tied_copies(model)}
    state = {name: tensor for name, tensor in tracer.tensors.items() if name not in dropped}
    with tracer:
        state = _as_on_disk(model, state)
    return {name: tracer.recipe(name, tensor) for name, tensor in state.items()}


def _tied_copies(model: Any) -> Iterator[str]:
    """The names that the model declares as tied, where another name has the same tensor."""
    declared = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    patterns = list(map(bare, declared))
    for names in ties_of(model):
        tied = [name for name in sorted(names) if any(re.search(p, name) for p in patterns)]
        yield from tied[: len(names) - 1]


def _as_on_disk(model: Any, state: dict[str, Any]) -> Any:
    modeling = sys.modules["transformers.modeling_utils"]
    if revert := getattr(modeling, "revert_weight_conversion", None):
        return revert(model, state)
    # transformers 4 only renames, and has no function that does it.
    kinds = " ".join(kind.__name__.lower() for kind in type(model).__mro__)
    if any(family in kinds for family in modeling.VLMS):
        renames = {new: old for old, new in model._checkpoint_conversion_mapping.items()}
        state = {_renamed(name, renames): tensor for name, tensor in state.items()}
    return model._fix_state_dict_keys_on_save(state)


def _renamed(name: str, renames: dict[str, str]) -> str:
    for new, old in renames.items():
        if re.search(new, name):
            return re.sub(new, re.sub(r"^\^|\(.*\)", "", old), name)
    return name


def kept_in_float32(model: Any) -> dict[str, list[str]]:
    """For each dtype, patterns for the names that from_pretrained() would leave in float32."""
    always = {*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())}
    for_half = {*always, *(getattr(model, "_keep_in_fp32_modules", None) or ())}
    return {
        dtype: [f"*{part}*" for part in sorted(parts)]
        for dtype, parts in (("bfloat16", always), ("float16", for_half))
    }


# ---- PEFT ----


@contextmanager
def _changed(config: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(config, name) for name in values}
    vars(config).update(values)
    try:
        yield
    finally:
        vars(config).update(before)


def _is_resized(model: Any, base: str | None) -> bool:
    """PEFT asks the Hub. The base model has been loaded, so its config is on this machine."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not (size and base):
        return False
    try:
        config = type(model.config).from_pretrained(base, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(config.vocab_size != size)


def _check_traceable(model: Any, config: Any) -> None:
    if any({"_tp_info", "_fsdp_wrapped_module"} & {*vars(m), *m._modules} for m in model.modules()):
        raise NotExportableError("PEFT would gather its weights from all ranks")
    if config.is_prompt_learning and not config.inference_mode:
        is_table = config.peft_type in ("PROMPT_TUNING", "PREFIX_TUNING")
        if not is_table or getattr(config, "prefix_projection", False):
            raise NotExportableError("PEFT saves what its prompt encoder computes")


def _adapter_weights(model: Any, adapter: str, described: Described) -> dict[str, Any]:
    config = model.peft_config[adapter]
    _check_traceable(model, config)
    tracer = Tracer({bare(name): facts for name, facts in described.items()})
    embeddings = _is_resized(model, config.base_model_name_or_path) or "auto"
    state_of = importlib.import_module("peft").get_peft_model_state_dict
    # With no base it asks no Hub, and for inference it takes a prompt's table as it is.
    quiet = _changed(config, base_model_name_or_path=None, inference_mode=True)
    with quiet, warnings.catch_warnings(), tracer:
        warnings.simplefilter("ignore")
        tensors = {name: tracer.tensors[bare(name)] for name in described}
        state = state_of(model, tensors, adapter, save_embedding_layers=embeddings)
    if not state:
        raise NotExportableError(f"PEFT finds no weights for the adapter {adapter!r}")
    live = {id(p): bare(name) for name, p in model.named_parameters()}
    prefix = "" if is_peft(model) else "base_model.model."
    return {
        prefix + bare(name): live.get(id(tensor)) or tracer.recipe(name, tensor)
        for name, tensor in state.items()
    }
