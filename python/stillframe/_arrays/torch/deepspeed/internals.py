"""Where DeepSpeed keeps an engine's state, and the set-ups in which that is out of reach.

Nothing here imports DeepSpeed, gathers a tensor or waits for a GPU.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stillframe._arrays.torch.flat_shards import FlatShard

# By an optimizer's class, its lists of parameters and of the flat masters that stand for them.
_FLATTENED = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp32_groups_flat"),
}
_STAGE_3, _UNFUSED = "DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer"
_WITHOUT_STATE = ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")

COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# A smaller power of a beta is lost when it is taken from 1 in float32.
_NEGLIGIBLE = 2**-30


class Partition(NamedTuple):
    """A tensor of master weights that the inner optimizer steps."""

    group: int
    master: torch.Tensor
    shards: list[tuple[Any, FlatShard]]  # for each of its parameters, the range that is here
    optimizer: Any


def is_engine(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__


def has_masters(engine: Any) -> bool:
    kind = _kind(engine)
    return kind in (*_FLATTENED, _STAGE_3, _UNFUSED) and not _is_dummy(engine.optimizer.optimizer)


def _is_dummy(optimizer: Any) -> bool:
    return type(optimizer).__name__ in _WITHOUT_STATE


def own_optimizer(engine: Any) -> Any:
    """The one that steps the model's own parameters, as in float32 without ZeRO. Else None."""
    optimizer = engine.optimizer
    return optimizer if optimizer is engine.basic_optimizer and not _is_dummy(optimizer) else None


def _is_quantised(parameter: Any) -> bool:
    """zero.Init() takes that option by itself, and the engine then knows nothing of it."""
    return hasattr(local_part(parameter), "ds_quant_scale")


def why_out_of_reach(engine: Any) -> str | None:
    """What the engine uses whose state a snapshot would lack."""
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    known = (*_FLATTENED, _STAGE_3, _UNFUSED, *_WITHOUT_STATE)
    uses = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "offload to NVMe": any(offload and offload.device == "nvme" for offload in offloads),
        "zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights()
        or any(map(_is_quantised, engine.module.parameters())),
        # These two heed their own switches, even if that of the whole section is off.
        "data_efficiency": engine.data_efficiency_enabled()
        or engine.curriculum_learning_enabled()
        or engine.random_ltd_enabled(),
        "DeepCompile": engine.is_deepcompile_enabled(),
        _kind(engine): _kind(engine) not in known and not own_optimizer(engine),
    }
    return next((name for name, is_used in uses.items() if is_used), None)


def has_partitioned_any() -> bool:
    """Whether ZeRO 3 has been at work in this process, which is quicker than a search."""
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return bool(zero and getattr(zero.Init, "param_id", True))


def shard_of(parameter: Any) -> FlatShard | None:
    """This rank's range of a parameter that ZeRO 3 has partitioned. None for any other value."""
    own = getattr(parameter, "ds_tensor", None) if isinstance(parameter, torch.Tensor) else None
    if own is None:
        return None
    start = min(own.ds_numel * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    end = min(start + own.ds_numel, parameter.ds_numel)
    return FlatShard(tuple(parameter.ds_shape), start, end, own, 0)


def is_placeholder(tensor: Any) -> bool:
    """A partitioned parameter holds no items itself, and a copy of it lacks the partition too."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point()
    return bool(is_plain and tensor.shape == (0,) and not hasattr(tensor, "ds_tensor"))


def local_part(parameter: Any) -> Any:
    own = getattr(parameter, "ds_tensor", None)
    return parameter if own is None else own


def partitions_of(engine: Any) -> list[Partition]:
    kind = _kind(engine)
    find = {_STAGE_3: _of_stage_3, _UNFUSED: _of_unfused}.get(kind, _of_flattened)
    return list(find(engine.optimizer)) if has_masters(engine) else []


def _of_flattened(wrapper: Any) -> Iterator[Partition]:
    """A group's parameters are views of one tensor, which the ranks divide evenly."""
    groups, masters = (getattr(wrapper, name) for name in _FLATTENED[type(wrapper).__name__])
    ranks = getattr(wrapper, "real_dp_process_group", None)
    for group, (parameters, master) in enumerate(zip(groups, masters, strict=True)):
        first = master.numel() * dist.get_rank(ranks[group]) if ranks else 0
        shards = []
        for parameter in parameters:
            own, count = first - parameter.storage_offset(), parameter.numel()
            start, end = (min(max(at, 0), count) for at in (own, own + master.numel()))
            at = start - own if start < end else 0
            shards.append((parameter, FlatShard(tuple(parameter.shape), start, end, master, at)))
        yield Partition(group, master, shards, wrapper.optimizer)


def _of_stage_3(wrapper: Any) -> Iterator[Partition]:
    """Each parameter is divided evenly, and a master has those of one sub-group in a row."""
    for number, master in enumerate(wrapper.fp32_partitioned_groups_flat):
        shards, at = [], 0
        for parameter in wrapper.fp16_groups[number]:
            own = shard_of(parameter)
            assert own
            shards.append((parameter, FlatShard(own.shape, own.start, own.end, master, at)))
            at += parameter.ds_tensor.ds_numel
        group = wrapper.sub_group_to_group_id[number]
        yield Partition(group, master, shards, wrapper._sub_group_optimizer(number))


def _of_unfused(wrapper: Any) -> Iterator[Partition]:
    for group, pairs in enumerate(map(zip, wrapper.fp16_groups, wrapper.fp32_groups)):
        for parameter, master in pairs:
            shard = FlatShard(tuple(master.shape), 0, master.numel(), master, 0)
            yield Partition(group, master, [(parameter, shard)], wrapper.optimizer)


def grad_scaler(engine: Any) -> Any:
    """PyTorch's, under torch_autocast."""
    inner = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return inner or engine.torch_autocast_z0_gradscaler


def loss_scale(engine: Any) -> tuple[Any, tuple[str, ...]]:
    """What holds the dynamic loss scale, and its attributes that training changes."""
    own = getattr(engine.optimizer, "__dict__", {})
    scaler = own.get("loss_scaler") or own.get("loss_scale_config")
    is_dynamic = getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)
    return scaler, _LOSS_SCALE if is_dynamic else ()


def is_within_step(engine: Any) -> bool:
    """Whether it holds the gradients of some batches, which wait for an optimizer step."""
    if engine._is_gradient_accumulation_boundary is not None:
        return not engine._is_gradient_accumulation_boundary
    if not engine.managed_gradient_accumulation():
        return bool(engine._unmanaged_backward_count)
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def drop_gathered(engine: Any, parameters: list[Any]) -> None:
    """ZeRO 3 keeps whole copies of some parameters, which would outlive a restore."""
    if engine:
        engine.empty_partition_cache()
    for parameter in parameters:
        parameter.partition()
        parameter.ds_secondary_tensor = None


def after_loading(wrapper: Any) -> None:
    """Brings what is derived from the inner optimizer's state into line with it."""
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if any(wrapper.optimizer.state.values()):
            wrapper._lazy_init_hp_params_optimizer_state()
    if hasattr(wrapper.optimizer, "ds_opt_adam"):
        _wind_cpu_adam(wrapper.optimizer)


def _wind_cpu_adam(adam: Any) -> None:
    """Its C++ half multiplies the betas up step by step, and after a jump would round otherwise."""
    steps = max((state.get("step", 0) for state in adam.state.values()), default=0)
    betas = [group["betas"] for group in adam.param_groups]
    if math.pow(max(map(max, betas)), steps) < _NEGLIGIBLE:
        return
    nothing = [torch.empty(0, dtype=torch.float32, device="cpu")] * 4
    for step in range(steps + 1):
        for pair in betas:
            adam.ds_opt_adam.adam_update(adam.opt_id, step, 0.0, *pair, 1.0, 0.0, True, *nothing)
