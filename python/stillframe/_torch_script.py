"""Records how the script built its models, optimizers and schedulers, and compares at a restore.

What it builds as before comes from the snapshot. What it builds differently, the user has changed.
"""

import weakref
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from . import _frameworks
from . import _torch_layers as layers
from ._config_changes import configs_in, with_changes
from ._encode import Encoder, parameter_ids
from ._json import Rendered
from ._matching import children
from ._outlines import Outlines
from ._three_way import ABSENT, Change, edited, settings
from ._torch_groups import plan_held_groups
from ._torch_objects import unwrapped
from ._torch_optimizer import check_new_options
from ._torch_options import (
    Part,
    Reconciliation,
    optimizer_as_built,
    options_of,
    saved_settings,
    scheduler_as_built,
    set_options,
)
from ._torch_schedulers import driven_by

if TYPE_CHECKING:
    from ._restore import Restore

_Optimizer = torch.optim.Optimizer
_LOOSE = ""  # the path under which parameters that are in no module are recorded together
_HELD_DEPTH, _HELD_ITEMS = 2, 256

# By id and location: the record of an object that has been trained or restored since. A second
# Checkpointer for the same objects would otherwise take what training made for the script's.
_first_seen: dict[int, dict[bytes, Any]] = {}


def is_part(value: Any) -> bool:
    if isinstance(value, (torch.nn.Module, _Optimizer)):
        return True
    return bool(driven_by(value) and _frameworks.stateful(value))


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
    def __init__(self, location: bytes, outlines: Outlines) -> None:
        self._location, self._outlines = location, outlines
        self._parts: dict[str, Any] = {}
        self._held: set[str] = set()  # the paths of those that are no entry of the state
        self._loose: dict[str, Any] = {}
        self._built: dict[str, Any] = {}
        self._orders: dict[str, list[str]] = {}  # of each model's parameters, as it was built
        self._text: Rendered | None = None
        self._is_settled = False
        self._rendered: dict[Any, tuple[Any, Any]] = {}

    # ---- Recording ----

    def look_at_state(self, state: Any, rehearsal: Encoder) -> None:
        parts = rehearsal.modules | rehearsal.optimizers | dict(configs_in(dict(state)))
        held: dict[str, Any] = {}
        for path, value in rehearsal.objects.items():
            if is_part(value):
                parts[path] = value
            elif not type(value).__module__.startswith("stillframe"):
                held |= _held_by(value, path)
        if not self._is_settled:
            rows = zip(rehearsal.names, rehearsal.arrays, strict=False)
            self._loose = {name: p for name, p in rows if isinstance(p, torch.nn.Parameter)}
        self.look(parts, held)

    def look(self, parts: dict[str, Any], held: dict[str, Any] | None = None) -> None:
        """Until training begins, a later look replaces an earlier one. After that it only adds."""
        if not self._is_settled:
            self._parts, self._held, self._built = {}, set(), {}
            if self._loose:
                self._built[_LOOSE] = self._loose_flags()
        parts = {path: unwrapped(part) for path, part in parts.items()}
        known = {id(part) for part in (*parts.values(), *self._parts.values())}
        for path, part in (held or {}).items():
            if id(part := unwrapped(part)) not in known and path not in self._parts:
                known.add(id(part))
                parts[path] = part
                self._held.add(path)
        added = {path: part for path, part in parts.items() if path not in self._parts}
        self._parts |= added
        for path, part in added.items():
            record = _first_seen.get(id(part), {}).get(self._location) or self._as_built(path)
            if optimizer := driven_by(part):
                record = record | {"optimizer": self._path_of(optimizer)}
            self._built[path] = record
        self._text, self._rendered = None, {}
        if self._is_settled:
            self._remember()

    def _path_of(self, optimizer: Any) -> str | None:
        groups = optimizer.param_groups
        alike = (p for p, part in self._parts.items() if getattr(part, "param_groups", 0) is groups)
        return next(alike, None)

    def _as_built(self, path: str) -> dict[str, Any]:
        part = self._parts[path]
        if isinstance(part, torch.nn.Module):
            outline = self._outlines.of(part)
            order = self._orders[path] = layers.order_of(outline)
            return layers.flags(outline) | {"names": _checksum(order)}
        if not isinstance(part, _Optimizer):
            return scheduler_as_built(part) if is_part(part) else {"config": settings(part)}
        names = self._names(with_paths=path not in self._held)
        members = [[names.get(which) for which in group] for group in parameter_ids(part)]
        return optimizer_as_built(part) | {"members": _checksum(members)}

    def _loose_flags(self) -> dict[str, Any]:
        return {"frozen": [name for name, p in self._loose.items() if not p.requires_grad]}

    def _modules(self) -> dict[str, Any]:
        return {path: p for path, p in self._parts.items() if isinstance(p, torch.nn.Module)}

    def parameters(self) -> dict[str, Any]:
        """By their paths."""
        return self._loose | {
            f"{path}/{name}": parameter
            for path, module in self._modules().items()
            for name, parameter in layers.parameters_in(self._outlines.of(module)).items()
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
        for path, part in self._parts.items():
            if not type(part).__weakrefoffset__:
                continue
            if id(part) not in _first_seen:
                weakref.finalize(part, _first_seen.pop, id(part), None).atexit = False
            _first_seen.setdefault(id(part), {}).setdefault(self._location, self._built[path])

    def is_scheduler(self, path: str) -> bool:
        return "optimizer" in self._built.get(path, ())

    # ---- Saving ----

    def describe(self, encoder: Encoder) -> dict[str, Any]:
        """After the walk: what the document holds beside the state."""
        if not self._built:
            return {}
        self._text = self._text or _rendered(self._built)
        beside = {}
        modules = self._modules() | encoder.modules
        for path, module in modules.items():
            beside[path] = self._describe_module(encoder, path, module)
        if self._loose:
            beside[_LOOSE] = self._loose_flags()
        is_walked = len(modules) == len(encoder.modules)
        for path, part in self._parts.items():
            if isinstance(part, _Optimizer):
                if not (is_walked and path in encoder.optimizers):
                    beside[path] = {"parameters": self._members(path, part)}
                if path in self._held or type(part).state_dict is not _Optimizer.state_dict:
                    groups = [_comparable(group) for group in options_of(part.param_groups)]
                    beside.setdefault(path, {})["settings"] = groups
            elif path in self._held and path not in modules:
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
        outline = self._outlines.of(module)

        def make() -> dict[str, Rendered]:
            fields, order = layers.flags(outline), layers.order_of(outline)
            if _checksum(order) != self._built.get(path, {}).get("names"):
                fields["order"] = order
            return {field: _rendered(names) for field, names in fields.items()}

        found = self._once(path, layers.summary(outline), make)
        attributes = layers.attributes(outline)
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
        if "config" not in self._built.get(path, ()) or "config" not in built.get(path, ()):
            return saved
        return with_changes(
            restore, built[path]["config"], self._built[path]["config"], saved, path
        )

    def plan(self, restore: "Restore", built: dict[str, Any], beside: dict[str, Any]) -> None:
        """Once the models are planned, and before the optimizers and schedulers."""
        restore.parameters |= self.parameters()
        optimizers = [p for p, part in self._parts.items() if isinstance(part, _Optimizer)]
        # A record that was made in mid-run has the layers as training left them.
        is_late = any(
            built.get(path, {}).get("steps") and not self._built[path]["steps"]
            for path in optimizers
        )
        for path, now in self._built.items():
            if path in beside and "frozen" in now and not restore.leaves(path):
                before = now if is_late and path in built else built.get(path, {})
                self._plan_layers(restore, path, [before, now, beside[path]])
        for path in optimizers:
            if "groups" not in built.get(path, ()) or not restore.resumes:
                continue
            if path not in self._held and not restore.covers(path, self._parts[path]):
                continue
            if not is_late and built[path]["members"] == self._built[path]["members"]:
                restore.as_before.add(path)
            if not restore.covers(path, self._parts[path]) and not restore.leaves(path):
                plan_held_groups(restore, self._parts[path], beside.get(path, {}), path)
            self._plan_options(restore, path, built)

    def _plan_layers(self, restore: "Restore", path: str, records: list[Any]) -> None:
        owners = {"frozen": self._loose}
        if path != _LOOSE:
            if path not in self._held and not restore.covers(path, self._parts[path]):
                return
            outline = self._outlines.of(self._parts[path])
            owners = layers.flag_owners(outline)
            layers.plan_pruning(restore, path, outline, records)
            order = records[2].get("order", self._orders.get(path))
            if order and records[0].get("names") == records[1]["names"]:
                restore.afterwards(path, partial(layers.set_order, outline, order))
            if restore.resumes and restore.has_own_part:
                layers.plan_metrics(restore, path, outline, records[2].get("attributes", {}))
        if restore.resumes and records[0]:
            restore.switched |= layers.plan_flags(restore, path, owners, records)

    def _plan_options(self, restore: "Restore", path: str, built: dict[str, Any]) -> None:
        def part(path: str) -> Part:
            live = self._parts.get(path)
            is_restored = path in self._held or restore.covers(path, live)
            is_restored &= not restore.leaves(path)
            saved = saved_settings(restore, path) if is_restored else None
            return Part(path, live, built.get(path), self._built.get(path), saved)

        records = built | self._built
        schedulers = [part(p) for p, record in records.items() if record.get("optimizer") == path]
        # One that is left out of the state may drive the optimizer all the same.
        is_driven = any("initial_lr" in group for group in self._built[path]["groups"])
        schedulers = [s for s in schedulers if s.now or not is_driven]
        if any(s.now and not s.before and s.saved is not None for s in schedulers):
            schedulers = [s._replace(before=s.before or s.now) for s in schedulers]
        for changed, edits in Reconciliation(restore, part(path), schedulers).edits.items():
            if not edits:
                continue
            restore.edits[changed] = edits
            if changed == path:
                if not restore.leaves(f"{path}/state"):
                    check_new_options(restore, self._parts[path], edits, path)
                restore.finally_do(path, partial(set_options, self._parts[path], edits))
            elif changed in self._held:
                restore.finally_do(changed, partial(_edit_scheduler, self._parts[changed], edits))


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


def _edit_scheduler(scheduler: Any, edits: list[Change]) -> None:
    state = scheduler.state_dict()
    for change in edits:
        state = edited(state, change.keys, change.now)
    scheduler.load_state_dict(state)
