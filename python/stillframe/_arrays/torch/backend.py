"""PyTorch's TrainingBackend: each name that protocol.py asks for, from the file that has it."""

# ruff: noqa: F401
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from stillframe._arrays.torch import objects, restore, scaler, tensors
from stillframe._arrays.torch.bulk import encode_many
from stillframe._arrays.torch.collectives import (
    collectives_so_far,
    excuse_failed_collectives,
    failed_collective,
    is_distributed,
)
from stillframe._arrays.torch.composites import (
    assemble,
    find_class,
    is_composite,
    is_sparse,
    overwrite,
    take_apart,
)
from stillframe._arrays.torch.ddp import gradient_orders
from stillframe._arrays.torch.deepspeed import model as zero_model
from stillframe._arrays.torch.deepspeed import optimizer as zero_optimizer
from stillframe._arrays.torch.deepspeed.entries import with_engines_opened
from stillframe._arrays.torch.deepspeed.internals import shard_of
from stillframe._arrays.torch.devices import *  # noqa: F403
from stillframe._arrays.torch.dtensor import box_of
from stillframe._arrays.torch.finite import non_finite
from stillframe._arrays.torch.loaders.position import follow_loaders
from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.objects import before_optimizer_steps, unwrapped
from stillframe._arrays.torch.outline import Outline
from stillframe._arrays.torch.preflight import readers
from stillframe._arrays.torch.script.record import Script
from stillframe._arrays.torch.team import team_of_job
from stillframe._arrays.torch.tensors import *  # noqa: F403
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step
from stillframe._arrays.torch.weights import (
    ChangeDetector,
    copy_of,
    copy_of_metric,
    copy_of_scale,
    may_be_weights,
    outline_of,
    reader_of,
    reshard,
    weights_of,
)
from stillframe._arrays.torch.wrappers import refuse_hidden_state, refuse_placeholders
from stillframe._tree.encode import Handler


def handler_for(kind: type) -> Handler | None:
    if kind is zero_optimizer.ZeroOptimizer:
        return zero_optimizer.encode_optimizer
    handler = tensors.tensor_handler(kind) or objects.handler_for(kind) or scaler.handler_for(kind)
    return zero_model.encoding(handler) if handler and issubclass(kind, Module) else handler


def planner_for(live: Any, saved: Any) -> Callable[..., None] | None:
    if isinstance(live, zero_optimizer.ZeroOptimizer) or zero_optimizer.is_saved_optimizer(saved):
        return zero_optimizer.plan_optimizer
    planner = restore.planner_for(live, saved)
    return zero_model.planning(planner) if planner and isinstance(live, Module) else planner


def skips_by_name(live: Any) -> bool:
    return isinstance(live, zero_optimizer.ZeroOptimizer) or restore.skips_by_name(live)
