"""The values of Lightning's ckpt_path that name a snapshot."""

import re
from contextlib import suppress
from typing import Any

from stillframe._binding.errors import Error, UsageError
from stillframe._core.functions import snapshots

OUR_PATHS = re.compile(r"last|best|step=([0-9]{1,18})")
BEST = "best"


def claim(kind: type[Any], trainer: Any, path: Any, has_model: bool) -> str | None:
    """What a ckpt_path means beside a callback of that kind. None leaves it to Lightning."""
    callbacks = trainer.checkpoint_callbacks
    ours = next((callback for callback in callbacks if isinstance(callback, kind)), None)
    if not ours or trainer.fast_dev_run:
        return None
    path = BEST if path is None and not has_model else path
    if path == BEST and not ours.monitor:
        monitoring = (other for other in callbacks if getattr(other, "monitor", None))
        return next(filter(None, (other.best_model_path for other in monitoring)), BEST)
    return path if isinstance(path, str) and OUR_PATHS.fullmatch(path) else None


def refuse_run(path: Any) -> None:
    """Lightning takes a run's location for a file, and its error names neither."""
    found = None
    with suppress(Error):
        found = path and snapshots(path)
    if found:
        raise UsageError(
            f"ckpt_path is {str(path)!r}, which is a run and not a file. Give it to Checkpoint() "
            'as the location, with ckpt_path="last", or as start_from'
        )
