"""An optimizer's state in Lightning's checkpoint, with no collective even if it is partitioned."""

from typing import Any

from stillframe._arrays.torch import partitioned
from stillframe._core.reader import Reading
from stillframe._core.saved_optimizers import PARTITION, record_of
from stillframe._core.stages import Stages

OPTIMIZERS = "optimizer_states"


def own_state(optimizer: Any) -> Any:
    if not partitioned.is_zero(optimizer):
        return optimizer.state_dict()
    partitioned.refuse_unreachable(optimizer, OPTIMIZERS)
    return partitioned.live_state(optimizer, OPTIMIZERS)


def complete_partitions(reading: Reading) -> None:
    """The read comes before the optimizers are made, and so before a rank knows its share."""
    states = reading.state.get(OPTIMIZERS, [])
    for number, saved in enumerate(states):
        if isinstance(saved, dict) and PARTITION in saved:
            path = f"{OPTIMIZERS}/{number}"
            states[number] = Stages(reading).completed(saved, path)
            record_of(reading.optimizers, path)["class"] = saved[PARTITION]["class"]
