"""Carries a change that the script made to an optimizer's options, or its schedule, into a run."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stillframe._arrays.torch.script.schedulers import classes_in, code_of, replay, steps_of
from stillframe._core import saved_optimizers
from stillframe._tree.three_way import ABSENT, Change, changes, same, settings

if TYPE_CHECKING:
    from stillframe._core.restore import Restore


class Part(NamedTuple):
    """An optimizer or a scheduler. Its settings are None where a side lacks it."""

    path: str
    live: Any
    before: Any  # the record of the start that the snapshot's job made
    now: Any  # the record of this start
    saved: Any  # its settings in the snapshot


def options_of(groups: Any) -> list[dict[str, Any]]:
    return list(map(saved_optimizers.options_of, groups))


def saved_settings(restore: "Restore", path: str) -> Any:
    """A scheduler's state, or an optimizer's groups. None if the snapshot has neither there."""
    saved = restore.beside.get(path, {}).get("settings", restore.saved_at(path))
    if isinstance(saved, dict) and "param_groups" in saved:
        saved = options_of(saved["param_groups"])
    found = settings(saved, restore.peek)
    return found if isinstance(found, (dict, list)) else None


def optimizer_as_built(optimizer: Any) -> dict[str, Any]:
    state = next(iter(optimizer.state.values()), None)
    step = settings(state.get("step")) if isinstance(state, dict) else None
    return {
        "groups": settings(options_of(optimizer.param_groups)),
        "defaults": settings(getattr(optimizer, "defaults", {})),
        # DCP makes one step, only to have the state allocated.
        "steps": step if isinstance(step, (int, float)) and step > 1 else 0,
    }


def scheduler_as_built(scheduler: Any) -> dict[str, Any]:
    state = settings(scheduler.state_dict())
    return {"state": state, "code": code_of(scheduler), "steps": steps_of(state)}


class Reconciliation:
    """Of one optimizer and its schedulers. `edits` has what to change in the snapshot, by path."""

    def __init__(self, restore: "Restore", optimizer: Part, schedulers: list[Part]) -> None:
        self.edits: dict[str, list[Change]] = {}
        self._restore, self._optimizer, self._schedulers = restore, optimizer, schedulers
        self._live = [part for part in schedulers if part.now]
        # A Checkpointer that was made in mid-run saw what training had made, and not the script.
        self._is_comparable = all(
            part.before["steps"] == part.now["steps"] and "replaced" not in part.before
            for part in (optimizer, *schedulers)
            if part.before and part.now and not self._is_another(part)
        )
        self._before = optimizer.before["groups"] if self._is_comparable else self._inferred()
        self._made = self._made_by_script()
        if self._made and len(self._before) == len(optimizer.now["groups"]):
            self._reconcile()

    @staticmethod
    def _is_another(part: Part) -> bool:
        codes = [record.get("code") for record in (part.before, part.now) if record]
        return len(codes) < 2 or bool(codes[0] and classes_in(codes[0]) != classes_in(codes[1]))

    def _inferred(self) -> list[Any]:
        """The groups as they were built before, going by the constructor's arguments."""
        before, now = self._optimizer.before["defaults"], self._optimizer.now["defaults"]
        before, now = (d | {"initial_lr": d.get("lr")} for d in (before, now))
        return [
            group | {k: before[k] for k in group if k in before and same(group[k], now.get(k))}
            for group in self._optimizer.now["groups"]
        ]

    def _made_by_script(self) -> list[str]:
        """Its changes, in words."""
        path, now = self._optimizer.path, self._optimizer.now
        found = [(path, c) for c in changes(self._before, now["groups"], now["groups"])]
        # A scheduler's first lr follows from the one that the script gave.
        if any(change.keys[-1:] == ("initial_lr",) for _, change in found):
            found = [(path, c) for path, c in found if c.keys[-1:] != ("lr",)]
        made = []
        for part in self._schedulers:
            if self._is_another(part):
                names = [r["code"][0] if r else "none" for r in (part.before, part.now)]
                made.append(f"{part.path} from {names[0]} to {names[1]}")
                continue
            if part.before["code"] != part.now["code"]:
                made.append(f"the function of {part.path}")
            if self._is_comparable:
                state = part.now["state"]
                found += [(part.path, c) for c in changes(part.before["state"], state, state)]
        made += (_in_words(path, change) for path, change in found if _is_set_by_user(change))
        return list(dict.fromkeys(made))

    def _reconcile(self) -> None:
        optimizer = self._optimizer
        try:
            old, new = self._at_saved_step()
        except Exception as error:
            self._refuse(f"the new schedule fails before it comes to that step ({error!r:.200})")
            return
        # Training added these, and what it did not give them came from the constructor.
        added = max(len(optimizer.saved or ()) - len(self._before), 0)
        old[optimizer.path] += [optimizer.before["defaults"]] * added
        new[optimizer.path] += [optimizer.now["defaults"]] * added
        for side in (old, new) if optimizer.saved else ():
            del side[optimizer.path][len(optimizer.saved) :]
        for part in (optimizer, *self._live):
            if part.saved is None:
                continue
            where = f"{part.path}/param_groups" if part is optimizer else part.path
            found = changes(old[part.path], new[part.path], part.saved)
            found = [c for c in found if not self._restore.skips(c.path(where))]
            if conflict := next((c for c in found if self._conflicts(part, c)), None):
                path = conflict.path(where)
                self._refuse(f"training has moved {path} to {conflict.saved!r:.80}", path)
                return
            self.edits[part.path] = found
        self._report()

    def _conflicts(self, part: Part, change: Change) -> bool:
        """A scheduler's copy of the lr is left to the verdict on the optimizer's own."""
        return change.conflicts and (part is self._optimizer or "_last_lr" not in change.keys)

    def _at_saved_step(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """By path, what the earlier script and this one would have had at the snapshot's step."""
        live, path = self._live, self._optimizer.path
        paths, objects = [part.path for part in live], [part.live for part in live]
        steps = [steps_of(part.now["state"] if part.saved is None else part.saved) for part in live]
        states, groups = [part.now["state"] for part in live], self._optimizer.now["groups"]
        earlier = [part.before["state"] if self._is_alike(part) else None for part in live]
        new = replay(objects, states, groups, steps)
        if not new:
            for part in live:
                if part.saved is not None and self._is_another(part):
                    raise ValueError(f"{part.path} cannot take over from another kind")
            earlier = [state or now for state, now in zip(earlier, states, strict=True)]
            old, new = (earlier, self._before), (states, groups)
        elif None not in earlier and len(live) == len(self._schedulers):
            old = replay(objects, earlier, self._before, steps) or (earlier, self._before)
        else:
            old = [part.saved for part in live], self._as_scheduled()
        sides = (dict(zip(paths, s, strict=True)) | {path: list(g)} for s, g in (old, new))
        return next(sides), next(sides)

    def _is_alike(self, part: Part) -> bool:
        """Whether the live scheduler can stand in for the earlier one."""
        same_code = part.before and part.before["code"] == part.now["code"]
        return bool(same_code and self._is_comparable and part.saved is not None)

    def _as_scheduled(self) -> list[Any]:
        """The earlier groups, with the saved values that the earlier schedule accounts for."""
        states = [saved_settings(self._restore, part.path) for part in self._schedulers]
        rates = [state.get("_last_lr") or [] for state in states if isinstance(state, dict)]
        groups = list(self._before)
        for at, saved in enumerate((self._optimizer.saved or [])[: len(groups)]):
            if any(same(rate[at : at + 1], [saved.get("lr")]) for rate in rates):
                cycled = ("momentum", "betas") if "max_momentum" in saved else ()
                groups[at] = groups[at] | {k: saved[k] for k in ("lr", *cycled) if k in saved}
        return groups

    def _refuse(self, cause: str, path: str | None = None) -> None:
        self.edits.clear()
        self._restore.conflicts(f"the script has changed {self._listed()}, and {cause}", path)

    def _report(self) -> None:
        edits = self.edits.get(self._optimizer.path, [])
        rate = next((change for change in edits if change.keys[1:] == ("lr",)), None)
        effect = (
            f". So lr is {rate.now!r}, and not {rate.saved!r}" if rate and self._schedulers else ""
        )
        if any(self.edits.values()):
            self._restore.say(f"the script has changed {self._listed()}, and that holds{effect}")

    def _listed(self) -> str:
        more = f" and {len(self._made) - 6} more" if len(self._made) > 6 else ""
        return ", ".join(self._made[:6]) + more


def scheduled_options(optimizer: Part, schedulers: list[Part]) -> list[Change]:
    """For an optimizer that starts anew, under schedulers that go on from the snapshot."""
    groups = optimizer.now["groups"]
    objects, states = [s.live for s in schedulers], [s.now["state"] for s in schedulers]
    replayed = replay(objects, states, groups, [steps_of(s.saved) for s in schedulers])
    return changes(groups, replayed[1], groups) if replayed else []


def _is_set_by_user(change: Change) -> bool:
    """Not what a scheduler copies from its optimizer, or keeps for itself."""
    names = [key for key in change.keys if isinstance(key, str)]
    private = names and names[-1].startswith("_") and names[-1] not in _PRIVATE_SETTINGS
    is_copy = names[-1:] == ["initial_lr"] and ABSENT in (change.before, change.now)
    return not private and not is_copy and names[-1:] != ["base_lrs"]


_PRIVATE_SETTINGS = ("_milestones", "_anneal_func_type", "_schedulers")


def _in_words(path: str, change: Change) -> str:
    name = next((key for key in reversed(change.keys) if isinstance(key, str)), "groups")
    name = "lr" if name == "initial_lr" else name.lstrip("_")
    return f"{name} of {path} from {change.before!r:.80} to {change.now!r:.80}"


def set_options(optimizer: Any, edits: list[Change]) -> None:
    """An option that is a tensor stays that tensor, since a CUDA graph may hold it."""
    for (at, key, *deeper), _, value, _ in edits:
        holder = optimizer.param_groups[at]
        for inner in deeper:
            holder, key = holder[key], inner
        live = holder.get(key) if isinstance(holder, dict) else holder[key]
        if value is ABSENT:
            holder.pop(key, None)
        elif isinstance(live, torch.Tensor):
            with torch.no_grad():
                live.copy_(torch.tensor(value, dtype=live.dtype))
        else:
            holder[key] = value
