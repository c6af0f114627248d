"""Snapshots and automatic resume for a loop that uses Accelerate. See docs/guides/accelerate.md."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stillframe._adapters.accelerate.internals import (
    PREPARED,
    check_setup,
    inner_optimizer,
    prepared_by,
    require,
)
from stillframe._adapters.accelerate.position import Pass, Position
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step
from stillframe._binding import arguments
from stillframe._binding.errors import MismatchError, UsageError, warn
from stillframe._binding.pending import Pending
from stillframe._core import checkpointer
from stillframe._core.preflight import check_state

__all__ = ["Checkpointer"]


def _prepared(accelerator: Any) -> dict[str, Any]:
    state = {}
    for kind, parts in prepared_by(accelerator).items():
        for number, part in enumerate(parts):
            name = f"{kind}_{number}" if number else kind
            state[name] = Position(part) if kind == "data" else inner_optimizer(part)
    if "model" not in state:
        raise UsageError(
            "the Accelerator has prepared no model. Make the Checkpointer after prepare()"
        )
    return state | ({} if accelerator.scaler is None else {"scaler": accelerator.scaler})


class _Progress:
    """The epoch that a resumed run enters, and the Accelerator's count of batches."""

    def __init__(self, accelerator: Any, positions: list[Position]) -> None:
        self.epoch = 0
        self._accelerator, self._positions = accelerator, positions
        self._passes: list[tuple[Position, Pass]] = []  # those that this epoch trains on
        self._mark()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch + self._has_left_loop(), "step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self._accelerator.step = state["epoch"], state["step"]
        self._passes = self._under_way()
        self._mark()

    def next_epoch(self) -> None:
        self.epoch, self._passes = self.epoch + 1, []
        self._mark()

    def break_off(self) -> None:
        """An epoch whose batches are not through goes back to its latest step."""
        if any(position.finished is began for position, began in self._passes):
            self.next_epoch()
            return
        for (position, _), mark in zip(self._passes, self._marks, strict=True):
            position.go_back_to(mark)
        self._passes = self._under_way() if self._passes else []
        self._accelerator.step, self._accelerator.sync_gradients = self._marked_count, True
        self._mark()

    def note_step(self) -> None:
        self._passes = self._passes or self._under_way()
        if not self._passes or self._has_left_loop():
            raise UsageError(
                "step() is outside the epoch's one loop over a prepared loader, so epochs() could "
                "not resume there. After that loop call save(); for any other kind of loop, "
                "leave epochs() out and keep the epoch in extra"
            )
        self._mark()

    def _mark(self) -> None:
        self._marks = [position.mark() for position, _ in self._passes]
        self._marked_count = self._accelerator.step

    def _under_way(self) -> list[tuple[Position, Pass]]:
        return [(position, position.current) for position in self._positions if position.current]

    def _has_left_loop(self) -> bool:
        return any(position.current is not began for position, began in self._passes)


class Checkpointer(checkpointer.Checkpointer):
    """A stillframe.Checkpointer for all that `accelerator` has prepared, and any other `state`."""

    def __init__(
        self,
        location: arguments.Location,
        accelerator: Any,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(accelerator, "prepare"):
            raise UsageError(
                f"the accelerator is a {type(accelerator).__name__}. The order is "
                "Checkpointer(location, accelerator)"
            )
        check_setup(accelerator)
        require("accelerate", accelerator, [*PREPARED.values(), "step", "scaler"])
        others = {} if state is None else state
        if not isinstance(others, Mapping):
            check_state(others)
        whole = _prepared(accelerator)
        self._positions = {name: p for name, p in whole.items() if isinstance(p, Position)}
        self._progress = whole["accelerator"] = _Progress(
            accelerator, list(self._positions.values())
        )
        if taken := sorted(whole.keys() & others.keys()):
            raise UsageError(
                f"state[{taken[0]!r}] has the name of something that the Accelerator has prepared, "
                "which is stored anyway. Leave it out, or rename it"
            )
        super().__init__(location, whole | dict(others), **options)
        self.global_step = 0
        self._accelerator = accelerator
        self._counts = self._count_prepared()
        self._has_restored = False
        self._loop: object = None  # stands for the call of epochs() that is under way

    def restore(
        self, step: int | None = None, *, tag: str | None = None, skip: Iterable[str] = ()
    ) -> int:
        """Also sets `global_step`, and has each loader go on from where it was."""
        self.global_step = super().restore(step, tag=tag, skip=skip)
        for name, position in self._positions.items():
            if position.is_pending and position.saved_length != position.length:
                position.end_pass()
                raise MismatchError(
                    f"{name} has {position.length} batches here, and {position.saved_length} in "
                    f"step {self.global_step}. Keep the data, the batch size and the number of "
                    f"ranks as they were, or start the epoch again with restore(skip=[{name!r}])"
                )
            if change := position.change:
                position.end_pass()
                raise MismatchError(
                    f"{name} {change} of step {self.global_step}. Build it as it was, or start "
                    f"the epoch again with restore(skip=[{name!r}])"
                )
        self._has_restored = True
        return self.global_step

    def epochs(self, count: int) -> Iterator[int]:
        """Restores, unless that is done. Yields the epochs that are left, and then saves."""
        count = arguments.whole_number("the number of epochs", count, 0)
        if not self._has_restored:
            self.restore()
        self._leave(self._loop)
        prepared = prepared_by(self._accelerator)
        optimizers = map(inner_optimizer, prepared["optim"])
        forget_unfinished_step([*prepared["model"], *optimizers, self._accelerator.scaler])
        if self._progress.epoch >= count:
            return
        loop = self._loop = object()
        try:
            while self._progress.epoch < count:
                yield self._progress.epoch
                self._progress.next_epoch()
        finally:
            self._leave(loop)
        super().save(self.global_step)

    def step(self, n: int | None = None, extra: Any = None) -> bool:
        """Counts one more optimizer step, or `n` in all. Does nothing while gradients add up."""
        if not self._accelerator.sync_gradients:
            return False
        self._check_prepared()
        if self._loop:
            self._progress.note_step()
        self.global_step = self._count(n, self.global_step + 1)
        return super().step(self.global_step, extra)

    def save(self, n: int | None = None, extra: Any = None, *, tag: str | None = None) -> Pending:
        """Always snapshots, by default as `global_step`."""
        self._check_prepared()
        self.global_step = self._count(n, self.global_step)
        if not self._accelerator.sync_gradients:
            warn(
                f"step {self.global_step} is saved while gradients add up, and a run that resumes "
                "from it will lack them. Save when accelerator.sync_gradients is true"
            )
        return super().save(self.global_step, extra, tag=tag)

    def _leave(self, loop: object) -> None:
        """A traceback may keep a generator alive, and end it in the middle of a later one."""
        if loop and loop is self._loop:
            self._loop = None
            self._progress.break_off()

    @staticmethod
    def _count(given: int | None, default: int) -> int:
        return default if given is None else arguments.whole_number("the step", given, 0)

    def _count_prepared(self) -> list[int]:
        counts = {kind: len(parts) for kind, parts in prepared_by(self._accelerator).items()}
        # More loaders may be prepared later, for an evaluation, and need no position.
        return list((counts | {"data": min(counts["data"], 1)}).values())

    def _check_prepared(self) -> None:
        if any(map(int.__gt__, self._count_prepared(), self._counts)):
            raise UsageError(
                "the Accelerator has prepared or registered more since this Checkpointer was made, "
                "and snapshots would lack that. Make the Checkpointer after the last prepare()"
            )
