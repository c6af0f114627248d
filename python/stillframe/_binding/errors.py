"""The exceptions that users see, and the log."""

import logging
import sys

_log = logging.getLogger("stillframe")


def report(message: str) -> None:
    _log.error("stillframe: %s", message)


def warn(message: str) -> None:
    _log.warning("stillframe: %s", message)


def note(message: str) -> None:
    _log.info("stillframe: %s", message)


def announce(message: str) -> None:
    """A note that shows unless the program has said how much of this log it wants."""
    silenced = _log.level or _log.disabled or _log.manager.disable >= logging.INFO
    if silenced or _log.isEnabledFor(logging.INFO):
        note(message)
    elif sys.stderr:
        # One write, or a line of `stillframe run` could land before the newline.
        print(f"stillframe: {message}\n", end="", file=sys.stderr, flush=True)


class Error(Exception):
    """Base of every error. Its text names the thing, the cause and the remedy."""


class UsageError(Error, ValueError):
    """A wrong argument or order of calls, or a value that cannot be stored."""


class NotFoundError(Error):
    """There is no such location, snapshot, step, tag or key."""


class DamagedError(Error):
    """No snapshot that would do is intact."""


class MismatchError(Error):
    """The state differs from the snapshot."""


class SupersededError(Error):
    """Another job has the run: it is still running there, or has taken it over."""


class UnreachableError(Error):
    """The server did not answer in time, or lost a part of a snapshot that was under way."""


class DeniedError(Error):
    """The server does not know the key, or the key may only read."""


class RanksError(Error):
    """Another rank made another call, or none in time."""


class EmptyError(NotFoundError):
    """The run never committed a snapshot."""


def unstorable(path: str, reason: str) -> UsageError:
    return UsageError(f"cannot store {path or 'the object'}: {reason}")
