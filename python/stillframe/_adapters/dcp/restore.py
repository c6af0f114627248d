"""Puts dcp.load() through the same restore as any other.

DCP asks only for what the live tree has, and then gives that tree to load_state_dict(). So each
optimizer is restored as a Checkpointer would, and its part of the tree is written anew from it.
"""

from collections.abc import Callable
from typing import Any

import torch

from stillframe._adapters.dcp import flat_names
from stillframe._adapters.dcp.internals import in_process
from stillframe._adapters.dcp.owners import Owners, parameters_of
from stillframe._arrays.torch.optimizer import undo_rounding
from stillframe._arrays.torch.script.layers import bare
from stillframe._binding.errors import MismatchError, warn
from stillframe._core.reader import Reading
from stillframe._core.restore import Restore
from stillframe._tree.decode import Stored
from stillframe._tree.matching import children


def plan(tree: Any, reading: Reading, location: bytes, is_first_rank: bool) -> Callable[[], None]:
    """Returns what is left to do once DCP's own items are in the tree."""
    owners, saved = Owners(tree, in_process(), reading), reading.state
    layouts, reading.state, reading.random = {}, {}, None
    for name, (path, node) in owners.places.items():
        if isinstance(part := owners.parts[name], torch.optim.Optimizer):
            layout = _Layout(owners, name, part, node)
            if numbered := layout.numbered(flat_names.at(saved, path), reading.beside):
                layouts[name], reading.state[name] = layout, numbered
    missing = [
        _missing_state(node, flat_names.at(saved, p), p, reading) for p, node in owners.unowned
    ]
    optimizers = {name: layout.optimizer for name, layout in layouts.items()}
    # Weights that are loaded without their optimizer start something else.
    resumes = bool(layouts) or not any("groups" in record for record in reading.built.values())
    restore = Restore(
        reading, optimizers, [], owners.script(location), resumes=resumes, can_skip=False
    )

    def finish() -> None:
        schedulers = [
            (owners.parts[name], node)
            for name, (_, node) in owners.places.items()
            if restore.edits.get(name) and name not in layouts
        ]
        for scheduler, node in schedulers:
            scheduler.load_state_dict(node)
        restore.apply()
        for scheduler, node in schedulers:
            node.update(scheduler.state_dict())
        for layout in layouts.values():
            layout.write()
        for add in missing:
            add()
        for change in restore.changes if is_first_rank else ():
            warn(change)

    return finish


class _Layout:
    """An optimizer's state in the tree: by number, by parameter name, or by name and flattened."""

    def __init__(self, owners: Owners, name: str, optimizer: Any, node: dict[Any, Any]) -> None:
        self.optimizer, self._name, self._node, self._names = optimizer, name, node, owners.names
        self._is_flat = "param_groups" not in node
        members = [m for group in node.get("param_groups", ()) for m in group["params"]]
        self._is_named = self._is_flat or any(isinstance(member, str) for member in members)
        models = {owners.names[id(p)].rpartition("/")[0] for p in parameters_of(optimizer)}
        # By the tree's name for it, each parameter that the optimizer has, or could be given
        self._ids = {
            owners.keys[which]: which
            for which, path in owners.names.items()
            if path.rpartition("/")[0] in models
        }
        self._is_alone = sum(place[1] is node for place in owners.places.values()) == 1
        self._keys: dict[int, str] = {}  # as the snapshot spells them

    def numbered(self, saved: Any, beside: dict[str, Any]) -> dict[str, Any] | None:
        """As state_dict() has it. None if the snapshot has it elsewhere, for a planner to find."""
        if not isinstance(saved, dict):
            return None
        if self._is_flat:
            saved = self._nested(saved, beside.get(self._name, {}).get("parameters"))
        state, groups = saved.get("state", {}), saved.get("param_groups")
        if not groups:
            return None
        if not self._is_named:
            state = {int(k) if str(k).isdecimal() else k: value for k, value in state.items()}
            return {**saved, "state": state}
        live = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        ours = {which for group in live for which in group}
        theirs = [[self._ids.get(bare(key), 0) for key in group["params"]] for group in groups]
        pairs = [p for p in zip(groups, theirs, strict=True) if self._is_alone or ours & set(p[1])]
        if not pairs or any(0 in ids for _, ids in pairs):
            return None
        for group, ids in pairs:
            self._keys |= zip(ids, group["params"], strict=True)
        # Names make the order irrelevant.
        members = [next((g for g in live if set(g) == set(ids)), ids) for _, ids in pairs]
        numbers = {which: n for n, which in enumerate(w for ids in members for w in ids)}
        names = [[self._names[which] for which in ids] for ids in members]
        beside[self._name] = beside.get(self._name, {}) | {"parameters": names}
        return {
            "state": {
                n: state[self._keys[w]] for w, n in numbers.items() if self._keys[w] in state
            },
            "param_groups": [
                group | {"params": [numbers[which] for which in ids]}
                for (group, _), ids in zip(pairs, members, strict=True)
            ],
        }

    def _nested(self, flat: dict[str, Any], recorded: Any) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
        for key, value in flat.items():
            kind, _, rest = key.partition(".")
            name, _, field = rest.rpartition(".")
            found.get(kind, {}).setdefault(name, {})[field] = value
        keys = {self._names.get(self._ids.get(bare(key), 0)): key for key in found["param_groups"]}
        live = [[self._names[id(p)] for p in g["params"]] for g in self.optimizer.param_groups]
        groups = [[keys.get(name) for name in group] for group in recorded or live]
        is_deeper = not found["state"].keys() <= found["param_groups"].keys()
        if is_deeper or not all(group and all(group) for group in groups):
            return {}
        options = [found["param_groups"][str(group[0])] | {"params": group} for group in groups]
        return {"state": found["state"], "param_groups": options}

    def write(self) -> None:
        optimizer, node = self.optimizer, self._node
        now = optimizer.state_dict()
        _keep_through_loading(optimizer)
        if not self._is_named:
            node.update(now)
            return
        keys = [self._key_of(parameter) for parameter in parameters_of(optimizer)]
        states = {key: now["state"].get(number, {}) for number, key in enumerate(keys)}
        groups = [g | {"params": [keys[n] for n in g["params"]]} for g in now["param_groups"]]
        if not self._is_flat:
            node.setdefault("state", {}).update(states)
            others = [g for g in node["param_groups"] if set(g["params"]).isdisjoint(keys)]
            node["param_groups"] = groups if self._is_alone else others + groups
            return
        for group in groups:
            for key in group.pop("params"):
                node |= {f"state.{key}.{field}": value for field, value in states[key].items()}
                node |= {f"param_groups.{key}.{field}": value for field, value in group.items()}

    def _key_of(self, parameter: Any) -> str:
        known = self._keys.get(id(parameter))
        return known or next(key for key, which in self._ids.items() if which == id(parameter))


def _keep_through_loading(optimizer: Any) -> None:
    """The load that follows casts the state, and set_state_dict() drops that of frozen layers."""
    states = {p: dict(state) for p, state in optimizer.state.items() if isinstance(state, dict)}
    is_frozen = {p for p in states if torch.is_tensor(p) and not p.requires_grad}
    is_cast = any(
        torch.is_tensor(value) and key != "step" and value.dtype != parameter.dtype
        for parameter, state in states.items()
        for key, value in state.items()
    )
    if not is_frozen and not is_cast:
        return

    def put_back(loaded: Any) -> None:
        undo_rounding(loaded, states)
        for parameter in is_frozen:
            loaded.state.setdefault(parameter, states[parameter])

    def forget(*_: Any) -> None:
        states.clear()
        is_frozen.clear()
        loading.remove()

    loading = optimizer.register_load_state_dict_post_hook(put_back)
    optimizer.register_step_pre_hook(forget)


def _missing_state(
    node: dict[Any, Any], saved: Any, path: flat_names.Path, reading: Reading
) -> Callable[[], None]:
    """For an optimizer that cannot be found: what it has yet to allocate, in host memory."""
    ours = {str(key) for key in node.get("state", ())}
    theirs = saved.get("state", {}) if isinstance(saved, dict) and "state" in node else {}
    missing = {key: state for key, state in theirs.items() if str(key) not in ours}
    values = (value for state in missing.values() for value in children(state))
    if any(isinstance(value, Stored) and value.global_shape for value in values):
        raise MismatchError(
            f"{reading.name} has sharded state for {'/'.join(map(str, path))} that the optimizer "
            "has yet to allocate. Take its state from get_state_dict(), beside the model's"
        )
    loaded = reading.new(missing, "cpu")

    def add() -> None:
        for key, state in reading.finished(loaded).items():
            node["state"][int(key) if str(key).isdecimal() else key] = state

    return add
