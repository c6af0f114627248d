"""Records how the script built its models, optimizers and schedulers, for each snapshot."""

import weakref
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from stillframe._arrays import backends
from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.script import additions, layers
from stillframe._arrays.torch.script.comparison import ROOT, Comparison
from stillframe._arrays.torch.script.options import (
    optimizer_as_built,
    options_of,
    scheduler_as_built,
)
from stillframe._arrays.torch.script.schedulers import code_of, driven_by, inner_scheduler
from stillframe._core.outlines import Outlines
from stillframe._tree.config_changes import configs_in, settings_of, with_changes
from stillframe._tree.encode import Encoder, parameter_ids
from stillframe._tree.json_text import Rendered
from stillframe._tree.matching import at, children
from stillframe._tree.three_way import ABSENT, settings

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

_Optimizer = torch.optim.Optimizer
_HELD_DEPTH, _HELD_ITEMS = 2, 256

# By id and location: the record of an object that has been trained or restored since. A second
# Checkpointer for the same objects would otherwise take what training made for the script's.
_first_seen: dict[int, dict[bytes, Any]] = {}


def is_part(value: Any) -> bool:
    if isinstance(value, (torch.nn.Module, _Optimizer)):
        return True
    return bool(driven_by(value) and backends.stateful(value))


def _is_library(scheduler: Any) -> bool:
    return isinstance(inner_scheduler(scheduler), torch.optim.lr_scheduler.LRScheduler)


def _held_by(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The parts among an object's attributes, whose states it probably wraps in its own."""
    items: Any = value.items() if isinstance(value, dict) else enumerate(children(value))
    items = items if depth else getattr(value, "__dict__", {}).items()
    for key, item in islice(items, _HELD_ITEMS):
        if is_part(item):
            yield f"{path}.{key}", item
        elif depth < _HELD_DEPTH and type(key) in (str, int):
            yield from _held_by(item, f"{path}.{key}", depth + 1)


class Script:
    def __init__(self, location: bytes, outlines: Outlines, *, is_late: bool = False) -> None:
        """If it `is_late`, an optimizer or scheduler that is seen first now is training's."""
        self._location, self.outlines, self._is_late = location, outlines, is_late
        self.state: Any = None
        # By model, its flags: before the latest hooks, and as the run's first start left them.
        self._unhooked: dict[str, Any] = {}
        self._hooked: dict[str, Any] = {}
        self._options: list[tuple[Any, Any]] = []  # each group, and its copy from before the hooks
        self._schedulers: dict[str, Any] = {}  # by path, the one that was last seen there
        self.parts: dict[str, Any] = {}
        self.held: set[str] = set()  # the paths of those that are no entry of the state
        self.loose: dict[str, Any] = {}
        self.built: dict[str, Any] = {}
        self.orders: dict[str, list[str]] = {}  # of each model's parameters, as it was built
        self._text: Rendered | None = None
        self._is_settled = False
        self._rendered: dict[Any, tuple[Any, Any]] = {}

    # ---- Recording ----

    def look_at_state(self, state: Any, dry_run: Encoder) -> None:
        parts = dry_run.modules | dry_run.optimizers | dict(configs_in(dict(state)))
        held: dict[str, Any] = {}
        groups = {id(getattr(one, "param_groups", one)) for one in dry_run.optimizers.values()}
        for path, value in dry_run.objects.items():
            # One that drives an optimizer which is not in the state may be its wrapper.
            driven = getattr(driven_by(value), "param_groups", None)
            if is_part(value) and (_is_library(value) or id(driven) in groups):
                parts[path] = value
            elif not type(value).__module__.startswith("stillframe"):
                held |= _held_by(value, path)
        if not self._is_settled:
            rows = zip(dry_run.names, dry_run.arrays, strict=False)
            self.loose = {name: p for name, p in rows if isinstance(p, torch.nn.Parameter)}
        self.look(parts, held)
        self.state = state
        record = self.built.setdefault(ROOT, {})
        record.setdefault("entries", additions.names_in(state))
        self.notice(state)

    def notice(self, state: Any) -> None:
        """At each step: what training has put into the state."""
        for path, known in self._schedulers.items():
            found = at(state, path)
            if found is not known and driven_by(found):
                self._schedulers[path] = found
                self._amend(path, replaced=code_of(found))
            record, functions = self.built[path], additions.functions_of(known)
            built = record["functions"]
            is_known = len(functions) == built + len(record.get("added_functions", ()))
            if not is_known and "replaced" not in record:
                self._amend(path, added_functions=additions.sources_of(functions, built))
        if state is self.state:
            record = self.built[ROOT]
            added = record.get("added", {})
            for name, value in state.items():
                if name not in record["entries"] and value is not None and name not in added:
                    added = added | {name: additions.holds_objects(value)}
                    self._amend(ROOT, added=added)

    def before_start_hooks(self) -> None:
        """A framework runs them again on a resume, and they may freeze what training unfroze."""
        outlines = {path: self.outlines.of(module) for path, module in self._modules().items()}
        self._unhooked = {path: layers.flags(outline) for path, outline in outlines.items()}
        groups = (
            g for p in self.parts.values() if isinstance(p, _Optimizer) for g in p.param_groups
        )
        self._options = [(group, dict(group)) for group in groups]

    def after_start_hooks(self) -> None:
        for path, restored in self._unhooked.items():
            outline, first = self.outlines.of(self.parts[path]), self._hooked.get(path)
            found = (
                layers.undo_repeated(outline, restored, first) if first else layers.flags(outline)
            )
            self._amend(path, hooked=found)

    def undo_hooks(self) -> None:
        """For those whose effect is in the snapshot already, whatever it is."""
        for group, options in self._options:
            group.update(options)
        for path, flags in self._unhooked.items():
            layers.set_flags(self.outlines.of(self.parts[path]), flags)

    def _amend(self, path: str, **fields: Any) -> None:
        self.built[path], self._text = self.built[path] | fields, None

    def look(self, parts: dict[str, Any], held: dict[str, Any] | None = None) -> None:
        """Until training begins, a later look replaces an earlier one. After that it only adds."""
        if not self._is_settled:
            self.parts, self.held, self.built, self._schedulers = {}, set(), {}, {}
            if self.loose:
                self.built[ROOT] = self._loose_flags()
        parts = {path: unwrapped(part) for path, part in parts.items()}
        known = {id(part) for part in (*parts.values(), *self.parts.values())}
        for path, part in (held or {}).items():
            if id(part := unwrapped(part)) not in known and path not in self.parts:
                known.add(id(part))
                parts[path] = part
                self.held.add(path)
        added = {path: part for path, part in parts.items() if path not in self.parts}
        self.parts |= added
        for path, part in added.items():
            record = _first_seen.get(id(part), {}).get(self._location) or self._as_built(path)
            if optimizer := driven_by(part):
                self._schedulers[path] = part
                record = record | {"optimizer": self._path_of(optimizer)}
            self.built[path] = record
        self._text, self._rendered = None, {}
        if self._is_settled:
            self._remember()

    def _path_of(self, optimizer: Any) -> str | None:
        groups = optimizer.param_groups
        alike = (p for p, part in self.parts.items() if getattr(part, "param_groups", 0) is groups)
        return next(alike, None)

    def _as_built(self, path: str) -> dict[str, Any]:
        part = self.parts[path]
        if isinstance(part, torch.nn.Module):
            outline = self.outlines.of(part)
            order = self.orders[path] = layers.order_of(outline)
            return layers.flags(outline) | {
                "names": _checksum(order),
                "rates": layers.rates(outline),
            }
        if not is_part(part):
            return {"config": settings_of(part)}
        if not isinstance(part, _Optimizer):
            record = scheduler_as_built(part) | {"functions": len(additions.functions_of(part))}
            return record | ({"replaced": record["code"]} if self._is_late else {})
        if self._is_late:
            return {}
        names = self._names(with_paths=path not in self.held)
        members = [[names.get(which) for which in group] for group in parameter_ids(part)]
        return optimizer_as_built(part) | {"members": _checksum(members)}

    def _loose_flags(self) -> dict[str, Any]:
        return {"frozen": [name for name, p in self.loose.items() if not p.requires_grad]}

    def _modules(self) -> dict[str, Any]:
        return {path: p for path, p in self.parts.items() if isinstance(p, torch.nn.Module)}

    def parameters(self) -> dict[str, Any]:
        """By their paths."""
        return self.loose | {
            f"{path}/{name}": parameter
            for path, module in self._modules().items()
            for name, parameter in layers.parameters_in(self.outlines.of(module)).items()
        }

    def _names(self, *, with_paths: bool) -> dict[int, str]:
        named = reversed(self.parameters().items())
        return {id(p): name if with_paths else name.rpartition("/")[2] for name, p in named}

    def settle(self) -> None:
        """From now on the parts are no longer as the script built them."""
        if not self._is_settled:
            self._is_settled = True
            self._remember()

    def _remember(self) -> None:
        for path, part in self.parts.items():
            if not type(part).__weakrefoffset__:
                continue
            if id(part) not in _first_seen:
                weakref.finalize(part, _first_seen.pop, id(part), None).atexit = False
            _first_seen.setdefault(id(part), {}).setdefault(self._location, self.built[path])

    def is_scheduler(self, path: str) -> bool:
        return "optimizer" in self.built.get(path, ())

    # ---- Saving ----

    def describe(self, encoder: Encoder) -> dict[str, Any]:
        """After the walk: what the document holds beside the state."""
        if not self.built:
            return {}
        self._text = self._text or _rendered(self.built)
        beside = {}
        modules = self._modules() | encoder.modules
        for path, module in modules.items():
            beside[path] = self._describe_module(encoder, path, module)
        if self.loose:
            beside[ROOT] = self._loose_flags()
        is_walked = len(modules) == len(encoder.modules)
        for path, part in self.parts.items():
            if isinstance(part, _Optimizer):
                if not (is_walked and path in encoder.optimizers):
                    beside[path] = {"parameters": self._members(path, part)}
                if path in self.held or type(part).state_dict is not _Optimizer.state_dict:
                    groups = [_comparable(group) for group in options_of(part.param_groups)]
                    beside.setdefault(path, {})["settings"] = groups
            elif path in self.held and path not in modules:
                beside[path] = {"settings": _comparable(part.state_dict())}
        flags, encoder.flags = encoder.flags, 0
        node = encoder.encode(beside, "", 0)
        encoder.flags = flags
        return {"built": self._text, "beside": node}

    def _once(self, subject: Any, facts: Any, make: Any) -> Any:
        known = self._rendered.get(subject)
        if not known or known[0] != facts:
            known = self._rendered[subject] = facts, make()
        return known[1]

    def _describe_module(self, encoder: Encoder, path: str, module: Any) -> Any:
        outline = self.outlines.of(module)

        def make() -> dict[str, Rendered]:
            fields: dict[str, Any] = layers.flags(outline)
            order = layers.order_of(outline)
            if _checksum(order) != self.built.get(path, {}).get("names"):
                fields["order"] = order
            built = self.built.get(path, {}).get("rates", {})
            moved = {k: v for k, v in layers.rates(outline).items() if built.get(k, v) != v}
            fields |= {"rates": moved} if moved else {}
            return {field: _rendered(names) for field, names in fields.items()}

        pruned = layers.pruned_in(outline)
        found = self._once(path, layers.summary(outline, pruned), make)
        attributes = layers.attributes(outline, pruned)
        return found | {"attributes": attributes} if attributes else found

    def _members(self, path: str, optimizer: Any) -> Any:
        """The names of its parameters, where the snapshot's rows cannot stand for them."""

        def make() -> Rendered:
            names = self._names(with_paths=True)
            return _rendered([list(map(names.get, group)) for group in groups])

        groups = parameter_ids(optimizer)
        return self._once(path, groups, make)

    # ---- Restoring ----

    def config(self, restore: "Restore", built: dict[str, Any], saved: Any, path: str) -> Any:
        """What stands at this path of the snapshot, once the script has had its say."""
        if "config" not in self.built.get(path, ()) or "config" not in built.get(path, ()):
            return saved
        return with_changes(restore, built[path]["config"], self.built[path]["config"], saved, path)

    def plan(self, restore: "Restore", built: dict[str, Any], beside: dict[str, Any]) -> None:
        """Once the models are planned, and before the optimizers and schedulers."""
        Comparison(self, restore, built, beside).plan()
        if restore.resumes:
            self._hooked = {path: record.get("hooked") for path, record in built.items()}


def _checksum(names: list[Any]) -> int:
    return zlib.crc32(ascii(names).encode())


def _rendered(values: Any) -> Rendered:
    return Rendered(Encoder().encode_all(values))


def _comparable(values: Any) -> Any:
    """As settings(), but with tensors left for the snapshot to read, since this must not wait."""
    if isinstance(values, torch.Tensor):
        return values.detach()
    if type(values) is dict:
        found = {key: _comparable(value) for key, value in values.items()}
        return {key: value for key, value in found.items() if value is not ABSENT}
    if type(values) is list and any(isinstance(item, torch.Tensor) for item in values):
        return [None if item is ABSENT else item for item in map(_comparable, values)]
    return settings(values)
