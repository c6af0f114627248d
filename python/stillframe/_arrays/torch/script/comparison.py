"""Compares the record of this start with the snapshot's, and plans what follows from that.

What the script builds as before comes from the snapshot. The rest, the user has changed.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from stillframe._arrays.torch.metrics import plan_metrics
from stillframe._arrays.torch.optimizer import check_new_options
from stillframe._arrays.torch.param_groups import plan_held_groups
from stillframe._arrays.torch.script import additions, layers
from stillframe._arrays.torch.script.options import (
    Part,
    Reconciliation,
    saved_settings,
    scheduled_options,
    set_options,
)
from stillframe._tree.three_way import Change, edited

if TYPE_CHECKING:
    from stillframe._arrays.torch.script.record import Script
    from stillframe._core.restore import Restore

ROOT = ""  # the path of the state itself, and of the parameters that are in no module


class Comparison:
    def __init__(
        self, script: "Script", restore: "Restore", built: dict[str, Any], beside: dict[str, Any]
    ) -> None:
        self._script, self._restore = script, restore
        self._before, self._now, self._beside = built, script.built, beside
        self._parts, self._held = script.parts, script.held

    def plan(self) -> None:
        restore, built, beside = self._restore, self._before, self._beside
        restore.parameters |= self._script.parameters()
        optimizers = [
            p for p, part in self._parts.items() if isinstance(part, torch.optim.Optimizer)
        ]
        # A record that was made in mid-run has the layers as training left them.
        is_late = any(
            built.get(path, {}).get("steps") and not self._now[path].get("steps")
            for path in optimizers
        )
        for path, now in self._now.items():
            if path in beside and "frozen" in now and not restore.leaves(path):
                before = now if is_late and path in built else built.get(path, {})
                self._plan_layers(path, [before, now, beside[path]])
        if not restore.resumes:
            return
        self._plan_additions()
        for path in optimizers:
            if "groups" not in self._now[path]:
                continue
            if restore.leaves(path):
                self._plan_new_optimizer(path)
            if "groups" not in built.get(path, ()):
                continue
            if path not in self._held and not restore.covers(path, self._parts[path]):
                continue
            if not is_late and built[path]["members"] == self._now[path]["members"]:
                restore.as_before.add(path)
            if not restore.covers(path, self._parts[path]) and not restore.leaves(path):
                plan_held_groups(restore, self._parts[path], beside.get(path, {}), path)
            self._plan_options(path)

    def _plan_additions(self) -> None:
        restore, built = self._restore, self._before
        before, now = built.get(ROOT, {}), self._now.get(ROOT, {})
        # A program with fewer entries is another, which may want only the model.
        if "added" in before and set(before["entries"]) <= set(now.get("entries", ())):
            additions.plan_added(restore, self._script.state, before["added"])
        for path, record in self._now.items():
            is_restored = restore.restores(path) or (
                path in self._held and not restore.leaves(path)
            )
            if "code" in record and "code" in built.get(path, ()) and is_restored:
                additions.check_replaced(restore, path, built[path], record)
                if "replaced" not in built[path]:
                    additions.plan_functions(restore, path, self._parts[path], built[path], record)

    def _plan_new_optimizer(self, path: str) -> None:
        """Most schedulers go on from the optimizer's lr, which would be the first again."""
        restore = self._restore
        schedulers = [
            Part(p, self._parts[p], None, record, saved_settings(restore, p))
            for p, record in self._now.items()
            if record.get("optimizer") == path and restore.covers(p, self._parts[p])
        ]
        optimizer = Part(path, self._parts[path], None, self._now[path], None)
        if edits := schedulers and scheduled_options(optimizer, schedulers):
            restore.say(f"{path} starts anew, with the lr that its schedule gives at this step")
            restore.finally_do(path, partial(set_options, optimizer.live, edits))

    def _plan_layers(self, path: str, records: list[Any]) -> None:
        restore = self._restore
        owners = {"frozen": self._script.loose}
        if path != ROOT:
            if path not in self._held and not restore.covers(path, self._parts[path]):
                return
            outline = self._script.outlines.of(self._parts[path])
            owners = layers.flag_owners(outline)
            layers.plan_pruning(restore, path, outline, records)
            order = records[2].get("order", self._script.orders.get(path))
            if order and records[0].get("names") == records[1]["names"]:
                restore.afterwards(path, partial(layers.set_order, outline, order))
            if restore.resumes and restore.has_own_part:
                saved = records[2].get("attributes", {})
                plan_metrics(restore, path, layers.metrics_in(outline), saved)
            if restore.resumes:
                layers.plan_rates(restore, path, outline, records)
        if restore.resumes and records[0]:
            restore.switched |= layers.plan_flags(restore, path, owners, records)

    def _plan_options(self, path: str) -> None:
        restore, built = self._restore, self._before

        def part(path: str) -> Part:
            live = self._parts.get(path)
            is_restored = path in self._held or restore.covers(path, live)
            is_restored &= not restore.leaves(path)
            saved = saved_settings(restore, path) if is_restored else None
            before, now = built.get(path), self._now.get(path)
            if before and now and "replaced" in before:
                before = now | {"replaced": before["replaced"]}
            return Part(path, live, before, now, saved)

        records = built | self._now
        schedulers = [part(p) for p, record in records.items() if record.get("optimizer") == path]
        # One that is left out of the state may drive the optimizer all the same.
        is_driven = any("initial_lr" in group for group in self._now[path]["groups"])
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


def _edit_scheduler(scheduler: Any, edits: list[Change]) -> None:
    state = scheduler.state_dict()
    for change in edits:
        state = edited(state, change.keys, change.now)
    scheduler.load_state_dict(state)
