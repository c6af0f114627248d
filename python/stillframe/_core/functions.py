"""Blocking stand-ins for torch.save and torch.load, and a listing."""

import ctypes
import json
from collections.abc import Iterable
from contextlib import closing
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from stillframe._arrays import backends
from stillframe._binding import arguments, interruptible, native, suggestions
from stillframe._binding.errors import NotFoundError, UsageError
from stillframe._binding.native import lib
from stillframe._core import collectives, lifetime
from stillframe._core.capture import Capture, collector_paused
from stillframe._core.pretrained import Pretrained
from stillframe._core.rank_differences import refuse_rank_differences
from stillframe._core.reader import Reader, Reading
from stillframe._core.stages import Stages
from stillframe._core.tokenizers import WithoutTokenizers, tokenizers_in
from stillframe._tree.decode import decode
from stillframe._tree.encode import Encoder

# The caller waits anyway, so a little memory that is reused beats an image of the whole state.
_STAGING_BYTES = 128 * 2**20


@suggestions.keywords
def save(
    obj: Any,
    location: arguments.Location,
    step: int | None = None,
    *,
    tag: str | None = None,
    copies: int = 1,
    compress: bool = False,
) -> None:
    """Adds `obj` to the run at `location`, and returns once it is durable. It prunes nothing.

    With no `step` it is step 0, and a run that has come further is refused.
    """
    path = arguments.location(location)
    start = native.START_EXTEND if step is None else native.START_APPEND
    step = arguments.optional_number("the step", step, 0, 0)
    encoded_tag = arguments.tag(tag)
    run = arguments.canonical(path)
    if lifetime.is_being_written(run):
        raise UsageError(
            f"a Checkpointer is writing to {native.text(path)}, and this would take the run from "
            "it. Use its save(), close it first, or name another location"
        )
    options = native.Options(
        size=ctypes.sizeof(native.Options),
        every=1,
        staging_bytes=_STAGING_BYTES,
        start=start,
        timeout_seconds=1,
        copies=arguments.whole_number("copies", copies, 1),
        compress=arguments.compress(compress),
    )
    if training := backends.training_in_use():
        training.refuse_placeholders({"what was given": obj})
    collectives.check(step)
    collectives.check_again_later(options)
    with collector_paused():
        capture, encoder, handle = Capture(), Encoder(), ctypes.c_void_p()
        if tokenizers := tokenizers_in(obj):
            obj = dict(WithoutTokenizers(obj))
        models = partial(Pretrained().describe, state={}, tokenizers=tokenizers)
        state = capture.describe(encoder, obj, None, None, models)
        interrupted = False
        try:
            interruptible.run(run, partial(lib.sf_open, path, options, handle))
            _take_run(run, handle, step)
            interruptible.take(run, handle, partial(lib.sf_take, handle, state, encoded_tag))
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            interruptible.close(run, partial(lib.sf_close, handle), patient=not interrupted)


def _take_run(run: bytes, handle: ctypes.c_void_p, step: int) -> None:
    """In slices, so that Ctrl-C leaves nothing waiting for another job's lease."""
    ask = partial(lib.sf_due, handle, step, native.FOR_SAVE, native.WAIT_SLICE_MS, ctypes.c_bool())
    while (outcome := interruptible.Call(run, ask).outcome())[0] == native.PENDING:
        pass
    native.check(*outcome)


def _pick(saved: Any, keys: list[str], reading: Reading, above: str = "") -> dict[Any, Any]:
    """The entries that `keys` name. A key may be a path, such as "optim/state"."""
    names = {str(name): name for name in saved} if isinstance(saved, dict) else {}
    picked = {names[key]: saved[names[key]] for key in keys if key in names}
    deeper: dict[str, list[str]] = {}
    for key in keys:
        head, _, rest = key.partition("/")
        if key not in names and not (rest and head in names):
            there = ", ".join(above + name for name in list(names)[:20]) or "no dict there"
            near = suggestions.hint(above + head, (above + name for name in names))
            raise NotFoundError(f"{reading.name} has no key {above + key!r}{near}. It has {there}")
        if key not in names and names[head] not in picked:
            deeper.setdefault(head, []).append(rest)
    for head, rests in deeper.items():
        picked[names[head]] = _pick(saved[names[head]], rests, reading, f"{above}{head}/")
    return picked


@suggestions.keywords
def load(
    location: arguments.Location,
    step: int | None = None,
    *,
    tag: str | None = None,
    keys: Iterable[str] | None = None,
    device: Any = None,
    rank: int | None = None,
) -> Any:
    """Returns the tree in the newest intact snapshot, or the one named. It only reads.

    `keys` reads just those entries. Tensors go to `device`, or else to where they were saved from.
    Sharded tensors come whole, and all ranks' names are joined; `rank` gives one rank's alone.
    """
    path = arguments.location(location)
    wanted = None if keys is None else arguments.paths("keys", keys)
    own = arguments.optional_number("rank", rank, 0, 0)
    if device is not None and device != "cpu":
        backends.training().ordinal_of(device)

    def plan(reading: Reading) -> tuple[Reading, Any]:
        if rank is None:
            refuse_rank_differences(reading, wanted)
            reading.state = Stages(reading).whole()
        elif any(stored.global_shape is not None for stored in reading.tensors):
            Stages(reading).whole()  # so that the shards of an optimizer find each other
        saved = reading.state if wanted is None else _pick(reading.state, wanted, reading)
        return reading, reading.new(saved, device)

    with closing(Reader(path, step, tag)) as reader, collector_paused():
        reading, tree = reader.read_newest_intact(plan, min(own, 2**32 - 1), 0)
        with reading.interpreting():
            return reading.finished(tree)


class Snapshot(dict[str, Any]):
    """A row of `stillframe ls --json`. Its keys can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _time(milliseconds: int) -> str | None:
    try:
        moment = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=milliseconds)
    except OverflowError:
        return None
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ") if milliseconds > 0 else None


def snapshots(location: arguments.Location) -> list[Snapshot]:
    """Lists a run's snapshots, oldest first, without reading their data."""
    rows: list[dict[str, Any]] = []

    def visit(context: Any, info: Any) -> None:
        rows.append({name: getattr(info[0], name) for name, *_ in native.SnapshotInfo._fields_})

    path = arguments.location(location)
    interruptible.run(object(), partial(lib.sf_list, path, native.Visitor(visit), None))
    for row in rows:
        for key in ("name", "status", "problem", "tag", "reason"):
            row[key] = row[key] and native.text(row[key])
        row["time"] = _time(row.pop("time_ms"))
        row["meta"] = row["meta"] and json.loads(row["meta"])
        row["extra"] = row["extra"] and decode(
            row["extra"], [], f"step {row['step']}", lenient=True
        )
    return [Snapshot(row) for row in rows]
