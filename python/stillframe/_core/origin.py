"""The snapshot of another run that a new one starts from."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stillframe._binding import arguments, suggestions
from stillframe._binding.errors import UsageError

# What an adapter takes beside the Checkpointer's options, to say where a new run starts.
ORIGIN_OPTIONS = ("start_from", "start_step", "start_tag", "skip")


class Origin(NamedTuple):
    location: bytes
    step: int | None
    tag: str | None
    keys: list[str] | None  # None for a branch, which takes all and goes on from that step
    skip: list[str]


def origin(
    state: Mapping[str, Any],
    location: arguments.Location,
    step: int | None = None,
    tag: str | None = None,
    keys: Iterable[str] | None = None,
    skip: Iterable[str] = (),
) -> Origin:
    wanted = None if keys is None else arguments.paths("keys", keys)
    if wanted == []:
        raise UsageError('keys is empty. Name what to load, such as ["model"], or leave it out')
    for key in wanted or ():
        if state.get(key) is None:
            raise UsageError(
                f"keys names {key!r}, which is no entry of the state"
                f"{suggestions.hint(key, state)}. Name whole entries, and leave parts of them out "
                "with skip=[...]"
            )
    path = arguments.canonical(arguments.location(location))
    return Origin(path, step, tag, wanted, arguments.paths("skip", skip))


def origin_of_adapter(
    start_from: Any, step: int | None, tag: str | None, skip: list[str]
) -> Origin | None:
    if start_from is not None:
        return origin({}, start_from, step, tag, None, skip)
    if step is not None or tag is not None:
        raise UsageError("start_step or start_tag is given alone. Name the run with start_from=")
    return None
