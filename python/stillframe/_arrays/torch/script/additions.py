"""What training has put into the state itself: a further entry, a scheduler, or its function.

Plain values come back. An object needs the script's code to be made, so its lack is refused.
"""

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

from stillframe._arrays import backends
from stillframe._arrays.torch.script.schedulers import inner_scheduler
from stillframe._tree.fingerprint import fingerprint
from stillframe._tree.matching import children

if TYPE_CHECKING:
    from stillframe._core.restore import Restore


def names_in(state: Mapping[str, Any]) -> list[str]:
    return [name for name, value in state.items() if value is not None]


def holds_objects(value: Any) -> bool:
    if backends.of_array(value):
        return bool(getattr(value, "requires_grad", False))
    if backends.stateful(value):
        return True
    return any(map(holds_objects, children(value)))


def plan_added(restore: "Restore", state: Any, added: dict[str, bool]) -> None:
    """`added` says of each entry whether it holds objects."""
    for name in [name for name in restore.unused if name in added]:
        if added[name] or not isinstance(state, MutableMapping):
            restore.conflicts(
                f"the job had added {name} to its state in mid-run, and it would be lost",
                name,
                "Put it in the state before restore()",
            )
        else:
            value = restore.anew(None, restore.saved_at(name), name)
            restore.afterwards(name, partial(_put, restore, state, name, value))
            restore.unused.remove(name)


def _put(restore: "Restore", state: Any, name: str, value: Any) -> None:
    state[name] = restore.finished(value)


def check_replaced(restore: "Restore", path: str, before: Any, now: Any) -> None:
    """Of a scheduler's records. Its state would mean something else to another one."""
    theirs, ours = (record.get("replaced", record["code"]) for record in (before, now))
    if theirs != ours and ("replaced" in before or "replaced" in now):
        kind = f"a {ours[0]}" if ours[0] != theirs[0] else "one with another function"
        restore.conflicts(
            f"{path} was replaced in mid-run, so it is a {theirs[0]} there and {kind} here",
            path,
            f"Put that {theirs[0]} in its place before resuming",
        )


def functions_of(scheduler: Any) -> list[Any]:
    """A LambdaLR has one for each group, so the loop adds one with a group."""
    functions: list[Any] = vars(inner_scheduler(scheduler)).get("lr_lambdas", [])
    return functions


def sources_of(functions: list[Any], built: int) -> list[int | None]:
    """For each, which of those that the script built it is like."""
    prints = list(map(fingerprint, functions))
    return [prints.index(each) if each in prints[:built] else None for each in prints[built:]]


def plan_functions(restore: "Restore", path: str, scheduler: Any, before: Any, now: Any) -> None:
    functions, built = functions_of(scheduler), now.get("functions", 0)
    sources = before.get("added_functions", [])
    if before.get("functions") != built or not (sources or len(functions) > built):
        return
    if None in sources:
        restore.conflicts(
            f"the job had given {path} a further function in mid-run, which only code can make",
            None,
            "Add that group and its function before resuming",
        )
        return
    added = [functions[source] for source in sources]
    restore.first_do(path, partial(functions.__setitem__, slice(built, None), added))
