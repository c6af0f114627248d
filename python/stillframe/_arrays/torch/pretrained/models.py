"""Finds the transformers and PEFT models in a module, and says which kind each is."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

# They are in the names of modules, and not in what save_pretrained() writes.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class NotExportableError(Exception):
    """Its text says why, as a clause."""


def bare(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def is_peft(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def models_in(module: Any) -> dict[str, Any]:
    """The outermost ones, by the prefix of their names in its state_dict()."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found, seen, waiting = {}, set(), [("", module)]
    for prefix, part in waiting:
        if part is None or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, kind) or is_peft(part):
            found[bare(prefix)] = part
        else:
            waiting += ((f"{prefix}{name}.", child) for name, child in part._modules.items())
    return found


def ties_of(model: Any) -> list[dict[str, tuple[dict[str, Any], str]]]:
    """For each parameter that has several names: by bare name, its module's table and its key."""
    groups: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for path, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                groups[id(parameter)][bare(f"{path}.{key}".lstrip("."))] = module._parameters, key
    return [group for group in groups.values() if len(group) > 1]


def adapters_of(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Each adapter's folder: "" for the one at the top, as PEFT and transformers choose it."""
    configs = getattr(model, "peft_config", {})
    if is_peft(model):
        top = "default"
    elif getattr(model, "_hf_peft_config_loaded", False):
        top = model.active_adapters()[0]
    elif configs and any(".base_layer." in name for name in names):
        top = "default" if "default" in configs else next(iter(configs))
    else:
        return {}
    return {name: "" if name == top else f"{name}/" for name in configs}
