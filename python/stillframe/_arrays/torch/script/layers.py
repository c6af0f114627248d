"""What training may change in a model, and state_dict() leaves out.

That is which layers are frozen, which are pruned, and the rates of dropout and of running means.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from stillframe._arrays.torch.metrics import running_state
from stillframe._arrays.torch.outline import Outline
from stillframe._tree.config_changes import merged_value

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

# Each field lists the names that are so, and this is the attribute that is then false.
_FLAGS = {"frozen": "requires_grad", "eval": "training", "untracked": "track_running_stats"}
_WRAPPER_NAMES = ("_orig_mod", "module", "_checkpoint_wrapped_module")
_PRUNED = ("_orig", "_mask")
_NAMES_SHOWN = 3


def bare(name: Any) -> str:
    """Without what wrappers and pruning add to it."""
    parts = (part for part in str(name).split(".") if part not in _WRAPPER_NAMES)
    return ".".join(parts).removesuffix("_orig")


def _dotted(prefix: str, name: str) -> str:
    """As state_dict() has it, which leaves out the wrapper for activation checkpointing."""
    parts = (*prefix.split("."), name)
    return ".".join(part for part in parts if part and part not in _WRAPPER_NAMES[::2])


def pruned_in(outline: Outline) -> dict[str, tuple[Any, str]]:
    """By name, the module and the attribute, in the order in which they were pruned."""
    prune = sys.modules.get("torch.nn.utils.prune")
    if not prune or not any(outline.pre_hooks):
        return {}
    found = {}
    for (prefix, module), hooks in zip(outline.named.items(), outline.pre_hooks, strict=True):
        names = [h._tensor_name for h in hooks.values() if isinstance(h, prune.BasePruningMethod)]
        for name in (n.removesuffix("_orig") for n in module._parameters) if names else ():
            if name in names:
                found[_dotted(prefix, name)] = module, name
    return found


def parameters_in(outline: Outline) -> dict[str, Any]:
    pruned = pruned_in(outline)
    found = {}
    for prefix, module in outline.named.items():
        for own, parameter in module._parameters.items():
            name = _dotted(prefix, own)
            unpruned = name.removesuffix("_orig")
            if parameter is not None:
                found[unpruned if unpruned in pruned else name] = parameter
    return found


def summary(outline: Outline, pruned: dict[str, Any]) -> Any:
    """Equal for as long as flags() and rates() are, and much quicker."""
    tracking = [norm.track_running_stats for norm in outline.norms.values()]
    rates = list(map(dict.get, *outline.rate_places))
    return outline, outline.changes, outline.trained, outline.modes, tracking, rates, list(pruned)


def flags(outline: Outline) -> dict[str, list[str]]:
    found = {
        "frozen": [name for name, p in parameters_in(outline).items() if not p.requires_grad],
        "untracked": [
            _dotted(n, "") for n, m in outline.norms.items() if not m.track_running_stats
        ],
        "pruned": list(pruned_in(outline)),
    }
    if outline.modes is not None:
        found["eval"] = [_dotted(name, "") for name in outline.in_eval_mode()]
    return found


def order_of(outline: Outline) -> list[str]:
    """Pruning changes it, and a norm over all gradients rounds by it."""
    return list(parameters_in(outline))


def rates(outline: Outline) -> dict[str, Any]:
    return {
        _dotted(prefix, name): own[name]
        for prefix, own, name in outline.rates
        if type(own[name]) in (int, float, type(None))
    }


def metrics_in(outline: Outline) -> dict[str, Any]:
    """By the prefix of their states' names."""
    return {_dotted(name, "x")[:-1]: metric for name, metric in outline.metrics.items()}


def attributes(outline: Outline, pruned: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, metric in metrics_in(outline).items():
        found |= {prefix + name: value for name, value in running_state(metric).items()}
    for name, (module, own) in pruned.items():
        # The next pruning goes by the product that the last forward pass left.
        found |= {name + end: getattr(module, own + end).detach() for end in ("", *_PRUNED)}
    return found


# ---- Restoring ----


def under_live_names(saved: dict[Any, Any], live: Any, pruned: Iterable[str]) -> dict[Any, Any]:
    """A state_dict with its pruned weights named as they are here. Masks come back afterwards."""
    saved = saved.copy()
    for name in pruned:
        if name in live and f"{name}_orig" in saved:
            saved[name] = saved.pop(f"{name}_orig")
            saved.pop(f"{name}_mask", None)
    for mask in [key for key in live if str(key).endswith("_mask") and key not in saved]:
        name = mask.removesuffix("_mask")
        if name in saved and f"{name}_orig" in live:
            saved[f"{name}_orig"], saved[mask] = saved.pop(name), live[mask]
    return saved


def plan_flags(
    restore: "Restore", path: str, owners: dict[str, dict[str, Any]], records: list[Any]
) -> dict[int, Any]:
    """`records` are of the start before, this start and the snapshot. `owners` go by field.

    Returns the parameters that the script has frozen or unfrozen, by id.
    """
    switched = {}
    for field, attribute in _FLAGS.items():
        if field not in owners or field not in records[2]:
            continue
        known = all(field in record for record in records)
        before, now = (set(record[field]) if known else set() for record in records[:2])
        saved, obeyed = set(records[2][field]), []
        for name, owner in owners[field].items():
            if restore.leaves(f"{path}/{name}" if path else name):
                continue
            is_off = name in saved
            if (name in before) != (name in now):
                switched[id(owner)] = owner
                obeyed += [name] * (is_off != (name in now))
                is_off = name in now
            if getattr(owner, attribute) == is_off:
                restore.afterwards(path, partial(setattr, owner, attribute, not is_off))
        if obeyed:
            more = f" and {len(obeyed) - _NAMES_SHOWN} more" * (len(obeyed) > _NAMES_SHOWN)
            names = ", ".join(obeyed[:_NAMES_SHOWN]) + more + f" in {path}" * bool(path)
            restore.say(f"the script has changed {attribute} of {names}, and that holds")
    return switched


def set_flags(outline: Outline, lists: dict[str, Any]) -> None:
    for field, owners in flag_owners(outline).items():
        off = set(lists.get(field, ()))
        for name, owner in owners.items() if field in lists else ():
            if getattr(owner, _FLAGS[field]) == (name in off):
                setattr(owner, _FLAGS[field], name not in off)


def undo_repeated(outline: Outline, restored: Any, first: dict[str, Any]) -> dict[str, Any]:
    """Takes back what hooks have done since `restored`, if it is what they left at `first`.

    Returns `first`, with what they now do otherwise.
    """
    now, kept, first = flags(outline), {}, dict(first)
    for field in _FLAGS.keys() & now.keys() & restored.keys() & first.keys():
        was, found, usual = (set(side[field]) for side in (restored, now, first))
        edited = (was ^ found) & (usual ^ found)
        kept[field], first[field] = was ^ edited, sorted(usual ^ edited)
    set_flags(outline, kept)
    return first


def set_order(outline: Outline, names: list[str]) -> None:
    places = {name: place for place, name in enumerate(names)}
    by_id = {id(p): places.get(name, -1) for name, p in parameters_in(outline).items()}
    for own in (m._parameters for m in outline.modules if isinstance(m._parameters, dict)):
        for name in sorted(own, key=lambda name: by_id.get(id(own[name]), -1)):
            own[name] = own.pop(name)


def flag_owners(outline: Outline) -> dict[str, dict[str, Any]]:
    owners = {
        "frozen": parameters_in(outline),
        "untracked": {_dotted(name, ""): norm for name, norm in outline.norms.items()},
    }
    # A model in eval mode is to be evaluated, or has yet to be put in training mode.
    if outline.modules[0].training:
        owners["eval"] = {_dotted(name, ""): module for name, module in outline.named.items()}
    return owners


def plan_rates(restore: "Restore", path: str, outline: Outline, records: list[Any]) -> None:
    before, now, moved = (record.get("rates", {}) for record in records)
    saved = before | moved
    for prefix, own, name in outline.rates:
        key = _dotted(prefix, name)
        if key in before and key in now and not restore.leaves(f"{path}/{key}"):
            value = merged_value(restore, path, key, before[key], now[key], saved[key])
            if own[name] != value:
                restore.afterwards(path, partial(own.__setitem__, name, value))


def plan_pruning(restore: "Restore", path: str, outline: Outline, records: list[Any]) -> None:
    before, now, saved = (record.get("pruned") for record in records)
    parameters, live = parameters_in(outline), pruned_in(outline)
    modules = {_dotted(prefix, ""): module for prefix, module in outline.named.items()}
    for name in dict.fromkeys([*live, *(saved or ())]):
        where = f"{path}/{name}"
        if name not in parameters or restore.leaves(where) or restore.leaves(f"{where}_orig"):
            continue
        is_scripts = before is not None and (name in before) != (name in now)
        if is_scripts and (name in live) != (name in (saved or ())):
            sides = ["here", "in the snapshot"][:: 1 if name in live else -1]
            restore.differs(where, f"is pruned {sides[0]}, and not {sides[1]}")
            continue
        prefix, _, own = name.rpartition(".")
        values = None
        if name in (saved or ()):
            stored, parameter = records[2]["attributes"], parameters[name]
            values = [restore.anew(parameter, stored[name + e], where) for e in ("", *_PRUNED)]
        restore.afterwards(path, _pruner(modules[prefix], own, name in live, values))


def _pruner(module: Any, name: str, is_pruned: bool, values: Any) -> Callable[[], None]:
    def set_pruning() -> None:
        from torch.nn.utils import prune

        if values is None:
            getattr(module, f"{name}_mask").fill_(1)
            prune.remove(module, name)
            return
        if not is_pruned:
            prune.identity(module, name)
        with torch.no_grad():
            for end, value in zip(_PRUNED, values[1:], strict=True):
                getattr(module, name + end).copy_(value)
        setattr(module, name, values[0].to(getattr(module, name).device))

    return set_pruning
