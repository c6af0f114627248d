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
        print(f"stillframe: {message}", file=sys.stderr, flush=True)


class Error(Exception):
    """Base of every error. Its text names the thing, the cause and the remedy."""

    __module__ = "stillframe"


class UsageError(Error, ValueError):
    """A wrong argument or order of calls, or a value that cannot be stored."""

    __module__ = "stillframe"


class NotFoundError(Error):
    """There is no such location, snapshot, step, tag or key."""

    __module__ = "stillframe"


class DamagedError(Error):
    """No snapshot that would do is intact."""

    __module__ = "stillframe"


class MismatchError(Error):
    """The state differs from the snapshot."""

    __module__ = "stillframe"


class SupersededError(Error):
    """Another job has the run: it is still running there, or has taken it over."""

    __module__ = "stillframe"


class UnreachableError(Error):
    """The server did not answer in time, or lost a part of a snapshot that was under way."""

    __module__ = "stillframe"


class DeniedError(Error):
    """The server does not know the key, or the key may only read."""

    __module__ = "stillframe"


class RanksError(Error):
    """Another rank made another call, or none in time."""

    __module__ = "stillframe"


class EmptyError(NotFoundError):
    """The run never committed a snapshot."""


def unstorable(path: str, reason: str) -> UsageError:
    return UsageError(f"cannot store {path or 'the object'}: {reason}")
