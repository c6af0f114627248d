"""Gives imported weights the names and shapes that the live model has, by its plan in reverse."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.pretrained.models import (
    NotExportableError,
    adapters_of,
    bare,
    models_in,
    ties_of,
)
from stillframe._arrays.torch.pretrained.plan import ADAPTER, MODEL, plan_of
from stillframe._arrays.torch.pretrained.record import within
from stillframe._arrays.torch.pretrained.settings import (
    IMPORTED_FILE,
    check_adapter_config,
    check_model_config,
)
from stillframe._arrays.torch.pretrained.tracing import ConversionError, sources_of
from stillframe._arrays.torch.tensors import dtype_name
from stillframe._binding.errors import MismatchError
from stillframe._binding.table import span
from stillframe._core.reader import Reading
from stillframe._tree.decode import Stored

# from_pretrained() passes over these buffers of older releases, in a model that computes them.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def fit_imported(reading: Reading, key: str, module: Any) -> list[str]:
    """Rewrites that entry of the reading. Returns the paths that such a folder never holds."""
    saved = reading.state.get(key)
    # A module's own state is an OrderedDict, and has the live names already.
    if type(saved) is not dict or not isinstance(module, torch.nn.Module):
        return []
    models = models_in(module := unwrapped(module))
    if len(models) != 1 or not all(isinstance(value, Stored) for value in saved.values()):
        return []
    ((prefix, model),) = models.items()
    described = {
        name: (dtype_name(value), tuple(getattr(value, "ds_shape", value.shape)))
        for name, value in module_state(module).items()
        if isinstance(value, torch.Tensor)
    }
    live = {bare(name): name for name in described}
    is_folder = any(stored.name.startswith(IMPORTED_FILE) for stored in reading.tensors)
    if not is_folder and all(bare(str(name)) in live for name in saved):
        return []
    try:
        plan = plan_of(model, within(described, prefix))
    except NotExportableError as error:
        if is_folder and isinstance(error, ConversionError):
            raise MismatchError(
                f"{key} cannot start from {reading.name}: {error}. Build it with from_pretrained()"
            ) from None
        return []
    files = plan["weights"]
    weights = files.get(MODEL) or files.get(ADAPTER) or next(iter(files.values()))
    if saved.keys().isdisjoint(weights):
        return []
    shapes = {bare(name).removeprefix(prefix): shape for name, (_, shape) in described.items()}
    if adapters := adapters_of(model, described):
        adapter = next((name for name in adapters if not adapters[name]), next(iter(adapters)))
        check_adapter_config(reading, key, model.peft_config[adapter])
    else:
        check_model_config(reading, key, model.config)
        for name in _ignored(model, saved.keys() - weights.keys() - shapes.keys()):
            del saved[name]
    fitted = _as_live(reading, saved, weights, shapes)
    _tie_copies(reading, model, fitted)
    saved.clear()
    saved.update({live.get(prefix + name, name): value for name, value in fitted.items()})
    wanted = {prefix + name for how in weights.values() for name in sources_of(how)}
    return [
        f"{key}/{own}"
        for name, own in live.items()
        if name.startswith(prefix) and name not in wanted and own not in saved
    ]


def _ignored(model: Any, unexpected: set[str]) -> list[str]:
    """Those that from_pretrained() leaves out without a word."""
    buffers = [bare(name) for name, _ in model.named_buffers()]
    patterns = [old for old in _OLD_BUFFERS if any(re.search(old, name) for name in buffers)]
    patterns += model._keys_to_ignore_on_load_unexpected or ()
    return [name for name in unexpected if any(re.search(p, str(name)) for p in patterns)]


def _tie_copies(reading: Reading, model: Any, fitted: dict[str, Stored]) -> None:
    """PEFT writes a tied weight under each name. Copies that differ stay apart, and are refused."""
    for names in ties_of(model):
        first: dict[Any, Stored] = {}
        for name in names:
            if (stored := fitted.get(name)) and not stored.global_shape:
                values = stored.dtype, stored.shape, stored.strides, reading.facts(stored).content
                fitted[name] = first.setdefault(values, stored)


def _as_live(
    reading: Reading, saved: dict[str, Stored], weights: dict[str, Any], shapes: dict[str, Any]
) -> dict[str, Stored]:
    """What does not fit the plan keeps its name, so that the restore reports it."""
    found: dict[str, Stored] = {}
    pieces = defaultdict(list)
    for name, stored in saved.items():
        how = weights.get(name, name)
        if isinstance(how, str):
            found[how] = stored
        elif stored.shape != tuple(how["shape"]) or stored.global_shape:
            found[name] = stored
        else:
            for piece in how["pieces"]:
                pieces[piece["from"]].append(_as_shard(stored, piece, shapes[piece["from"]]))
    for name, shards in pieces.items():
        reading.join_shards(shards)
        found[name] = shards[0]
    return found


def _as_shard(stored: Stored, piece: dict[str, Any], whole: tuple[int, ...]) -> Stored:
    shape, strides = [1] * len(whole), [1] * len(whole)
    for axis, size, stride in zip(piece["axes"], piece["size"], stored.strides, strict=True):
        if axis >= 0:
            shape[axis], strides[axis] = size, stride
    skipped = sum(at * stride for at, stride in zip(piece["at"], stored.strides, strict=True))
    return replace(
        stored,
        shape=tuple(shape),
        strides=tuple(strides),
        offset_bytes=stored.offset_bytes + skipped * stored.item_bytes,
        span_bytes=span(shape, strides) * stored.item_bytes,
        global_shape=whole,
        offset=tuple(piece["start"]),
    )
