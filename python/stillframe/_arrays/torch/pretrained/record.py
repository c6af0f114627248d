"""Adds the models' files and plans to a snapshot. Each is made once, and again when it changes.

They are rows of bytes after the state's own, so the store checks, reuses and compresses them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.pretrained.files import files_of, written_by
from stillframe._arrays.torch.pretrained.frozen import FrozenBase
from stillframe._arrays.torch.pretrained.models import NotExportableError, bare, models_in, ties_of
from stillframe._arrays.torch.pretrained.plan import kept_in_float32, plan_of
from stillframe._arrays.torch.pretrained.tracing import Described
from stillframe._binding.errors import warn
from stillframe._core.tokenizers import is_tokenizer
from stillframe._tree.encode import Encoder
from stillframe._tree.json_text import fits_json

_ATOMS = {type(None), bool, int, float, str}
_MAX_DEPTH = 8
_FEW_ITEMS = 64  # of a tokenizer's tables, only the length of longer ones is compared
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_USUAL_NAMES = ("processing_class", "processor", "tokenizer")


def _frozen(value: Any, most: float = float("inf"), depth: int = 0) -> Any:
    """A copy of a config's values, to compare with later ones."""
    if type(value) in _ATOMS:
        return value
    if hasattr(type(value), "save_pretrained") or hasattr(value, "__dataclass_fields__"):
        return _frozen_items(getattr(value, "__dict__", {}), most, depth)
    if not isinstance(value, (dict, list, tuple, set)):
        return type(value)
    return len(value) if len(value) > most else _frozen_items(value, most, depth)


def _frozen_items(items: Any, most: float, depth: int) -> Any:
    keys, values = (list(items), items.values()) if isinstance(items, dict) else (None, items)
    if depth == _MAX_DEPTH:
        return keys
    return keys, [v if type(v) in _ATOMS else _frozen(v, most, depth + 1) for v in values]


def _why(error: Exception) -> str:
    text = str(error) if isinstance(error, NotExportableError) else repr(error)
    return text[:500].replace("\0", "").encode(errors="replace").decode()


def _add(encoder: Encoder, name: str, content: bytes) -> int:
    return encoder.add_bytes(f"pretrained:{name}", content)


class _Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._size = tokenizer, 0
        self._files: dict[str, bytes] = {}
        self._seen: Any = None

    def _look(self) -> Any:
        """Its len() may list the whole vocabulary. An added token takes the next number."""
        added = None
        with suppress(Exception):
            added = self._inner().convert_ids_to_tokens(self._size)
        stages = {}
        for name in _STAGES:
            # A fast tokenizer has them in Rust. Each gives its JSON, without the vocabulary.
            with suppress(Exception):
                stages[name] = getattr(self._inner().backend_tokenizer, name).__getstate__()
        return added, stages, _frozen(self.tokenizer, _FEW_ITEMS)

    def _inner(self) -> Any:
        return vars(self.tokenizer).get("tokenizer", self.tokenizer)

    def files(self) -> dict[str, bytes]:
        if self._look() != self._seen:
            try:
                self._files = written_by(self.tokenizer.save_pretrained)
            except Exception as error:
                self._files = {}
                warn(f"snapshots carry no {type(self.tokenizer).__name__}: {_why(error)}")
            with suppress(Exception):
                self._size = len(self._inner())
            self._seen = self._look()
        return self._files


class _Model:
    def __init__(self, model: Any, key: str, prefix: str, described: Described) -> None:
        self.model, self.described = model, described
        self.path = "/".join(filter(None, (key, prefix.removesuffix("."))))
        kept = kept_in_float32(model)
        self._record = {"path": self.path, "key": key, "prefix": prefix, "float32": kept}
        self._files: dict[str, bytes] = {}
        self._plan, self._refusal = b"", ""
        self._ties: list[dict[str, Any]] = []
        self._seen: Any = None
        self._base = FrozenBase()

    def _renew(self) -> None:
        model = self.model
        configs = [getattr(model, name, None) for name in ("config", "generation_config")]
        adapters = getattr(model, "peft_config", None)
        is_loaded = vars(model).get("_hf_peft_config_loaded")
        seen = _frozen([*configs, adapters, is_loaded and model.active_adapters()])
        tied = ({id(table.get(key)) for table, key in group.values()} for group in self._ties)
        if seen == self._seen and all(len(ids) == 1 for ids in tied):
            return
        self._seen, self._ties = seen, ties_of(model)
        plan = plan_of(model, self.described)
        self._plan = json.dumps(plan, separators=(",", ":")).encode()
        self._base.watch(model, plan)
        self._files, self._refusal = files_of(model, self.described), ""

    def describe(self, encoder: Encoder, beside: dict[str, bytes]) -> dict[str, Any]:
        """A model that cannot be exported can still be resumed, so that stops no snapshot."""
        try:
            self._renew()
            self._base.check()
        except Exception as error:
            if not self._refusal:
                name = self.path or "the model"
                warn(f"`stillframe export` will not write {name} as a folder: {_why(error)}")
            self._refusal = _why(error)
        if self._refusal:
            return self._record | {"refusal": self._refusal}
        files = {
            name: _add(encoder, f"{self.path}/{name}", content)
            for name, content in (beside | self._files).items()
        }
        return self._record | {"files": files, "plan": _add(encoder, self.path, self._plan)}


def _rows_under(encoder: Encoder, key: str) -> Described:
    start = f"{key}/" if key else ""
    return {
        name.removeprefix(start): (dtype, tuple(box[0] if box else shape))
        for name, ((dtype, _), shape, _, _, _, box) in zip(
            encoder.names, encoder.layouts, strict=True
        )
        if name.startswith(start)
    }


def within(described: Described, prefix: str) -> Described:
    """Those of the submodule with that bare prefix, under its own names."""
    found = {}
    for name, facts in described.items():
        if bare(name).startswith(prefix):
            words, taken = name.split("."), 0
            while bare(".".join([*words[:taken], ""])) != prefix:
                taken += 1
            found[".".join(words[taken:]).removeprefix("_orig_mod.")] = facts
    return found


class Record:
    def __init__(self) -> None:
        self._models: list[tuple[_Model, Any]] = []  # each with the entry that holds it
        self._tokenizers: dict[int, _Tokenizer] = {}
        self._rows: Any = None
        self._unstored: set[str] = set()

    def _find(self, encoder: Encoder, modules: dict[str, Any]) -> None:
        known = {model.path: model for model, _ in self._models}
        self._models = []
        for key, module in modules.items():
            found = models_in(module) if fits_json(key) else {}
            rows = _rows_under(encoder, key) if found else {}
            # As export names them.
            wrapper = "module." * all(bare(name).startswith("module.") for name in rows)
            for prefix, live in found.items():
                model = _Model(live, key, prefix.removeprefix(wrapper), within(rows, prefix))
                before = known.get(model.path)
                if before and before.model is live and before.described == model.described:
                    model = before
                if model.described:
                    self._models.append((model, module))

    def describe(
        self, encoder: Encoder, state: Mapping[str, Any], tokenizers: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """After the walk. A framework's hooks may have put a dict in the place of a module."""
        held = {key: unwrapped(v) for key, v in state.items() if isinstance(v, torch.nn.Module)}
        modules = held | encoder.modules
        rows = encoder.names.copy(), encoder.layouts.copy(), list(map(id, modules.values()))
        if rows != self._rows:
            self._find(encoder, modules)
        self._rows = rows
        known, self._tokenizers, records = self._tokenizers, {}, []
        for model, module in self._models:
            files = {}
            if (found := _tokenizer_for(model.path, module, tokenizers)) is not None:
                own = known.setdefault(id(found), _Tokenizer(found))
                files, self._tokenizers[id(found)] = own.files(), own
            records.append(model.describe(encoder, files))
        for name in tokenizers.keys() - self._unstored - {"processing_class"}:
            if id(tokenizers[name]) not in self._tokenizers:
                self._unstored.add(name)
                warn(f"{name} is not stored: it is the tokenizer of no model in the state")
        return records


def _tokenizer_for(path: str, module: Any, given: dict[str, Any]) -> Any:
    """The one that is named after the model, or has a usual name, or is the only one."""
    found = {name: value for name, value in vars(module).items() if is_tokenizer(value)} | given
    for name in (f"{path.rpartition('/')[2]}_tokenizer", *_USUAL_NAMES):
        if name in found:
            return found[name]
    return next(iter(found.values())) if len(found) == 1 else None
