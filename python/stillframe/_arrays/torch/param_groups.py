"""Which live parameters a saved optimizer's groups stand for."""

from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from stillframe._arrays.torch.script.layers import bare

if TYPE_CHECKING:
    from stillframe._core.restore import Restore


def _ids(groups: list[list[Any]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def named(restore: "Restore", names: list[str | None]) -> list[Any]:
    """The live parameter of each saved name, or None."""
    exact = restore.parameters
    loose = {} if exact.keys() >= set(names) else {_bare_path(n): p for n, p in exact.items()}
    return [name and exact.get(name, loose.get(_bare_path(name))) for name in names]


def _bare_path(path: str) -> str:
    above, _, name = path.rpartition("/")
    return f"{above}/{bare(name)}"


def arrange(
    restore: "Restore", optimizer: Any, saved: dict[Any, Any], theirs: list[Any], path: str
) -> tuple[list[list[Any]], dict[Any, Any]] | None:
    """The groups that the optimizer is to have, and the saved state to go with them.

    None if they are to be matched by position. `theirs` are the saved parameters, from named().
    """
    ours = [list(group["params"]) for group in optimizer.param_groups]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if len(theirs) != sum(sizes) or any(parameter is None for parameter in theirs):
        return None
    rest = iter(theirs)
    groups = [list(islice(rest, size)) for size in sizes]
    if _ids(groups) == _ids(ours):
        return None
    if path in restore.as_before:
        return groups, saved

    def others(side: list[list[Any]]) -> list[list[int]]:
        return [[which for which in group if which not in restore.switched] for group in _ids(side)]

    # An optimizer that is built from the trainable parameters gains and loses what was switched.
    if others(groups) != others(ours):
        return None
    old = chain.from_iterable(group["params"] for group in saved["param_groups"])
    states = {id(p): saved["state"].get(number) for p, number in zip(theirs, old, strict=True)}
    numbers = {which: number for number, which in enumerate(chain.from_iterable(_ids(ours)))}
    return ours, saved | {
        "state": {number: states[which] for which, number in numbers.items() if states.get(which)},
        "param_groups": [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [numbers[which] for which in members]}
            for group, members in zip(saved["param_groups"], _ids(ours), strict=True)
        ],
    }


def plan_held_groups(restore: "Restore", optimizer: Any, record: Any, path: str) -> None:
    """For an optimizer that another object loads, which would go by position unchecked."""
    names = record.get("parameters", [])
    ours = [group["params"] for group in optimizer.param_groups]
    theirs = [named(restore, group) for group in names]
    if not names or _ids(ours) == _ids(theirs) or any(p is None for g in theirs for p in g):
        return
    if path in restore.as_before:
        restore.first_do(path, lambda: set_groups(optimizer, theirs, [{}] * len(theirs)))
        return
    trios = zip(*map(chain.from_iterable, (ours, theirs, names)), strict=False)
    name = next((name for own, other, name in trios if own is not other), None)
    how = (
        f"another parameter here than {name}" if name else "other groups here than in the snapshot"
    )
    restore.differs(path, f"has {how}")


def set_groups(optimizer: Any, groups: list[list[Any]], saved: list[dict[Any, Any]]) -> None:
    """Their options come with the state."""
    del optimizer.param_groups[len(groups) :]
    kept = len(optimizer.param_groups)
    for group, members in zip(optimizer.param_groups, groups, strict=False):
        group["params"][:] = members
    for members, group in zip(groups[kept:], saved[kept:], strict=True):
        names = group.get("param_names")
        given = list(zip(names, members, strict=True)) if names else members
        optimizer.add_param_group({"params": given})
