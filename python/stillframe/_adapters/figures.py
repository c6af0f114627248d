"""A Checkpointer's figures, as a framework's loggers take them."""

from stillframe._core.checkpointer import Checkpointer

PREFIX = "stillframe/"
_AS_THEY_ARE = ("goodput", "snapshot_seconds", "at_risk_steps", "at_risk_seconds")
# Start-up is left out, since a job without snapshots has it too.
_LOST = ("snapshot_seconds", "restart_seconds", "redone_seconds")


def figures(ckpt: Checkpointer) -> dict[str, float]:
    """This rank's, up to the latest step. It waits neither for the GPU nor for another rank.

    There are none before the first step, when a goodput of 0 would only spoil the chart.
    """
    stats = ckpt.stats()
    if not (stats["progress_seconds"] or stats["redone_seconds"]):
        return {}
    found = {name: stats[name] for name in _AS_THEY_ARE}
    found["lost_seconds"] = sum(stats[name] for name in _LOST)
    return {PREFIX + name: float(value) for name, value in found.items()}
