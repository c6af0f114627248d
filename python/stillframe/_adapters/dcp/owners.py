"""The models, optimizers and schedulers behind a tree, of which DCP shows only the values."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from stillframe._adapters.dcp.flat_names import Path
from stillframe._adapters.dcp.internals import RATES, address_of, in_process
from stillframe._arrays.torch.script.layers import bare, parameters_in
from stillframe._arrays.torch.script.options import options_of
from stillframe._arrays.torch.script.record import Script
from stillframe._arrays.torch.script.schedulers import driven_by, steps_of
from stillframe._core.outlines import Outlines
from stillframe._tree.encode import MAX_DEPTH
from stillframe._tree.three_way import same, settings

_noted: set[bytes] = set()  # the locations for which the script's optimizers have been seen


def note_as_built(location: bytes) -> None:
    """A run's first start loads nothing, and its first save comes too late for this."""
    script = Script(location, Outlines())
    parts = {str(at): found() for at, found in enumerate(in_process()) if found()}
    if any(isinstance(part, torch.optim.Optimizer) for part in parts.values()):
        _noted.add(location)
    script.look({}, parts)
    script.settle()


def _dicts(tree: Any, path: Path = ()) -> Iterator[tuple[Path, dict[Any, Any]]]:
    if isinstance(tree, dict):
        yield path, tree
    if len(path) < MAX_DEPTH and isinstance(tree, (dict, list)):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(item, (dict, list)):
                yield from _dicts(item, (*path, str(key) if isinstance(tree, dict) else key))


def _is_optimizers(node: dict[Any, Any]) -> bool:
    return "param_groups" in node or any(str(key).startswith("param_groups.") for key in node)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Owners:
    def __init__(self, tree: Any, candidates: list[weakref.ref[Any]], reading: Any = None) -> None:
        """The records in the `reading` of a snapshot tell those that look alike apart."""
        self.parts: dict[str, Any] = {}
        self.places: dict[str, tuple[Path, dict[Any, Any]]] = {}  # but of the models
        self.names: dict[int, str] = {}  # of the parameters, as the record has them
        self.keys: dict[int, str] = {}  # of the same, as the tree has them
        self.unowned: list[tuple[Path, dict[Any, Any]]] = []  # optimizers' states
        self.outlines = Outlines()
        self._built: dict[str, Any] = reading.built if reading else {}
        self._beside: dict[str, Any] = reading.beside if reading else {}
        live = [part for found in candidates if (part := found()) is not None]
        nodes = list(_dicts(tree))
        self._find_models(nodes, [part for part in live if isinstance(part, torch.nn.Module)])
        optimizers = [part for part in live if isinstance(part, torch.optim.Optimizer)]
        for path, node in nodes:
            if _is_optimizers(node):
                self._find_optimizers(path, node, optimizers)
        for name, owner in list(self.parts.items()):
            for part in live:
                if isinstance(part, LRScheduler) and driven_by(part) is owner:
                    self._find_scheduler(nodes, part, name)

    def script(self, location: bytes, *, in_training: bool = False) -> Script:
        script = Script(location, self.outlines, is_late=in_training and location in _noted)
        script.look({}, self.parts)
        script.settle()
        return script

    def _add(self, path: Path, part: Any) -> str:
        name = "/".join(map(str, path)) or type(part).__name__
        while name in self.parts:
            name += "+"
        self.parts[name] = part
        return name

    def _find_models(self, nodes: list[Any], roots: list[Any]) -> None:
        leaves = {address_of(v): (path, key) for path, node in nodes for key, v in node.items()}
        leaves.pop(0, None)
        found: list[Any] = []
        for root in roots:
            parameters = parameters_in(self.outlines.of(root))
            shown = [name for name, p in parameters.items() if address_of(p) in leaves]
            if shown:
                found.append((-len(shown), shown[0], len(found), root, parameters))
        for _, first, _, root, parameters in sorted(found):
            if id(parameters[first]) in self.names:
                continue
            path, key = leaves[address_of(parameters[first])]
            where, prefix = self._add(path, root), bare(first).removesuffix(bare(key))
            for name, parameter in parameters.items():
                self.names.setdefault(id(parameter), f"{where}/{name}")
                self.keys.setdefault(id(parameter), bare(name).removeprefix(prefix))

    def _find_optimizers(self, path: Path, node: dict[Any, Any], optimizers: list[Any]) -> None:
        shown = {address_of(value) for _, inner in _dicts(node) for value in inner.values()} - {0}
        optimizers = [o for o in optimizers if set(map(id, parameters_of(o))) <= self.names.keys()]
        found = [o for o in optimizers if not shown.isdisjoint(_addresses_in(o))]
        if not found:
            found = [o for o in optimizers if not _addresses_in(o) and self._is_like(o, node)]
            if len(found) > 1:
                record = self._beside.get("/".join(map(str, path)), {}).get("parameters", [[]])
                found = [o for o in found if set(self._names_in(o)) >= set(record[0])]
            found = found if len(found) == 1 else []
        for optimizer in sorted(found, key=self._names_in):
            self.places[self._add(path, optimizer)] = path, node
        if not found:
            self.unowned.append((path, node))

    def _names_in(self, optimizer: Any) -> list[str]:
        return [self.names[id(parameter)] for parameter in parameters_of(optimizer)]

    def _is_like(self, optimizer: Any, node: dict[Any, Any]) -> bool:
        ours, theirs = optimizer.param_groups, node.get("param_groups")
        if not isinstance(theirs, list):
            keys = {bare(str(key).rpartition(".")[0]) for key in node}
            return all(f"param_groups.{self.keys[id(p)]}" in keys for p in parameters_of(optimizer))
        sizes = [[len(group.get("params", ())) for group in side] for side in (ours, theirs)]
        return sizes[0] == sizes[1] and same(*(settings(options_of(s)) for s in (ours, theirs)))

    def _find_scheduler(self, nodes: list[Any], scheduler: Any, optimizer: str) -> None:
        state, taken = scheduler.state_dict(), {id(node) for _, node in self.places.values()}
        rates = settings(state.get(RATES))
        for path, node in nodes:
            if id(node) in taken or RATES not in node or not node.keys() <= state.keys():
                continue
            is_alike = same(settings(node[RATES]), rates)
            is_alike &= steps_of(node) == steps_of(state)
            recorded = self._built.get("/".join(map(str, path)), {}).get("optimizer", optimizer)
            if is_alike and recorded == optimizer:
                self.places[self._add(path, scheduler)] = path, node
                return


def _addresses_in(optimizer: Any) -> set[int]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return {address_of(value) for state in states for value in state.values()} - {0}
