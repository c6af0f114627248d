"""Keeps out of every snapshot what an aborted collective has left in the state."""

import ctypes

from stillframe._arrays import backends
from stillframe._binding import native
from stillframe._binding.errors import RanksError


def _failure() -> str | None:
    training = backends.training_in_use()
    cause = training.failed_collective() if training else None
    return cause and f"{cause}, so the state may hold garbage. Restart the job, or call restore()"


def check(step: int) -> None:
    if failure := _failure():
        raise RanksError(f"step {step} is not saved: {failure}")


def _check_for_library(problem: int, size: int) -> bool:
    try:
        failure = _failure()
    except Exception as error:
        failure = f"it is unknown whether a collective has failed ({error!r})"
    text = (failure or "").encode(errors="replace")[:size]
    ctypes.memmove(problem, text, len(text))
    return not failure


_CHECK = native.CollectivesCheck(_check_for_library)


def check_again_later(options: native.Options) -> None:
    """The host runs ahead of the GPU, so a collective may be aborted after the snapshot's call."""
    training = backends.training_in_use()
    if training and training.is_distributed():
        options.check_collectives = _CHECK


def excuse() -> None:
    """For a state that owes nothing to the collectives so far."""
    if training := backends.training_in_use():
        training.excuse_failed_collectives()
