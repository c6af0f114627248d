"""A saved optimizer's state by the names of its parameters, which it knows only by position."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stillframe._core.reader import Part
from stillframe._tree.decode import Stored

_PER_PARAMETER = ("params", "param_names")  # the lists in a group that are no options

# A rank that has the state of only some parameters lists those under this key, as its "params".
PARTITION = "stillframe_partition"


class Slot(NamedTuple):
    """What an optimizer holds for one parameter."""

    key: Any  # the parameter's name; or its key in the state, if the snapshot lacks it
    parameter: Stored | None
    group: int
    options: dict[Any, Any]
    label: Any  # its entry in "param_names"
    state: Any
    is_held: bool  # False if its state is another rank's


def is_optimizer(saved: Any) -> bool:
    if not isinstance(saved, dict) or not isinstance(saved.get("state"), dict):
        return False
    groups = saved.get("param_groups")
    return type(groups) is list and all(
        isinstance(group, dict) and type(group.get("params")) is list for group in groups
    )


def without_partition(saved: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in saved.items() if key != PARTITION}


def record_of(records: list[dict[str, Any]], path: str) -> dict[str, Any]:
    key = path.encode(errors="surrogatepass").hex()
    return next((record for record in records if record["path"] == key), {})


def options_of(group: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER}


def slots_of(part: Part, saved: dict[Any, Any], path: str) -> Iterator[Slot]:
    rows = iter(record_of(part.optimizers, path).get("parameters", ()))
    held = set(saved[PARTITION]["params"]) if PARTITION in saved else None
    for index, group in enumerate(saved["param_groups"]):
        options, labels = options_of(group), iter(group.get("param_names", ()))
        for number in group["params"]:
            row = next(rows, None)
            parameter = None if row is None else part.tensors[row]
            key = parameter.name if parameter else number
            state = saved["state"].get(number)
            yield Slot(
                key,
                parameter,
                index,
                options,
                next(labels, None),
                state,
                held is None or number in held,
            )


def assemble(
    saved: dict[Any, Any], groups: list[tuple[dict[Any, Any], list[Slot]]]
) -> dict[Any, Any]:
    """A state_dict() like `saved`, for groups that each have their options and their slots."""
    state: dict[int, Any] = {}
    built, count = [], 0
    for options, slots in groups:
        numbered = dict(enumerate(slots, count))
        count += len(slots)
        state |= {number: slot.state for number, slot in numbered.items() if slot.state is not None}
        labels = [slot.label for slot in slots if slot.label is not None]
        built.append(options | {"params": list(numbered)})
        if labels:
            built[-1]["param_names"] = labels
    return without_partition(saved) | {"state": state, "param_groups": built}
