"""Describes PyTorch's tensors for a snapshot, and makes and fills them for a restore."""

import re
from typing import Any

import torch
from torch.torch_version import TorchVersion

from stillframe._arrays.torch.composites import encode_composite, is_composite
from stillframe._arrays.torch.devices import NVIDIA
from stillframe._arrays.torch.dtensor import box_of, is_dtensor
from stillframe._binding.errors import Error, unstorable
from stillframe._binding.native import HOST
from stillframe._binding.table import STABLE, Box, Layout, Memory, has_gaps, span
from stillframe._tree.decode import Scalar, Stored
from stillframe._tree.encode import Encoder, Handler

NAME = "torch"
Array: Any = torch.Tensor

_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_DESCRIBED = {dtype: (name, dtype.itemsize) for name, dtype in _DTYPES.items()}
REAL_DTYPES = {dtype: described for dtype, described in _DESCRIBED.items() if not dtype.is_complex}
_NUMBERS = {
    dtype
    for name, dtype in _DTYPES.items()
    if re.fullmatch(r"bool|u?int(8|\d\d)|b?float(8_.*|\d\d)|complex(64|128)", name)
}

_PIECE_BYTES = 2**20
_LEGACY_STREAM, _PER_THREAD_STREAM = 0, 2


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def memory_of(tensor: torch.Tensor) -> Memory | None:
    """None if the bytes are out of reach, or are not the values."""
    if tensor.is_conj() or tensor.is_neg() or not (tensor.is_cpu or (tensor.is_cuda and NVIDIA)):
        return None
    if tensor.layout != torch.strided:
        return None
    return Memory(tensor.data_ptr(), tensor.get_device(), tensor.stride())


def is_unfillable(tensor: torch.Tensor) -> bool:
    """Whether it has no memory to read into."""
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_mkldnn


def has_room_for_a_copy(tensor: torch.Tensor) -> bool:
    """With as much again to spare, and 1 GiB besides."""
    device = tensor.device
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached >= 2 * tensor.nbytes + 2**30


def await_current_streams(devices: set[int]) -> None:
    """A read waits without limit only for the default streams."""
    for device in devices:
        torch.cuda.current_stream(device).synchronize()


def released_bytes(devices: set[int]) -> dict[int, int] | None:
    """How much the allocator has ever given back to each GPU's driver. None if that is unknown.

    Until it gives back more, all that a living storage has held stays mapped.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return None
    released = {}
    for device in devices:
        reserved = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
        if reserved["allocated"] - reserved["freed"] != reserved["current"]:
            return None  # The program has reset the counts.
        released[device] = reserved["freed"]
    return released


def is_freed(tensor: torch.Tensor) -> bool:
    """As FSDP leaves a parameter. The address of a view is then just its offset, which is not 0."""
    return tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


def why_not_writable(tensor: torch.Tensor) -> str | None:
    if tensor.is_meta:
        return "is on the meta device; call to_empty() first"
    return "has had its memory freed" if is_freed(tensor) else None


# ---- Saving ----


def add_tensor(
    encoder: Encoder, tensor: torch.Tensor, path: str, flags: int, box: Box | None
) -> int | None:
    """The common case. None if this is not it."""
    try:
        dtype = REAL_DTYPES[tensor.dtype]
        if not tensor.is_contiguous() or tensor.is_neg() or is_freed(tensor):
            return None
        if tensor.is_cuda and NVIDIA:
            layout = (dtype, tensor.shape, None, tensor.get_device(), flags, box)
        elif tensor.is_cpu:
            layout = (dtype, tensor.shape, None, HOST, flags & ~STABLE, box)
        else:
            return None
        return encoder.add(path, layout, tensor.data_ptr(), tensor)
    except (KeyError, RuntimeError):
        return None


def _row(tensor: torch.Tensor, flags: int, box: Box | None) -> tuple[Layout, int, torch.Tensor]:
    dtype, device = _DESCRIBED[tensor.dtype], tensor.get_device()
    return (dtype, tensor.shape, tensor.stride(), device, flags, box), tensor.data_ptr(), tensor


def _compacted(tensor: torch.Tensor) -> torch.Tensor:
    """Copies the items as integers, since not every dtype can be copied as itself."""
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    raw = tensor.detach().view(words.get(tensor.element_size(), tensor.dtype))
    try:
        return raw.contiguous().view(tensor.dtype)
    except torch.cuda.OutOfMemoryError:
        whole = raw.as_strided([span(raw.shape, raw.stride())], [1]).cpu()
        return whole.as_strided(raw.shape, raw.stride()).contiguous().view(tensor.dtype)


def _add_unusual_tensor(
    encoder: Encoder, tensor: torch.Tensor, path: str, flags: int, box: Box | None
) -> int:
    if tensor.is_meta and not encoder.allows_unfilled:
        raise unstorable(path, "it is on the meta device and has no values. Materialise it first")
    if tensor.dtype not in _DESCRIBED or tensor.is_nested or tensor.layout != torch.strided:
        raise unstorable(path, "it is a quantized, nested or MKL-DNN tensor. Store plain tensors")
    if not encoder.dry_run and (tensor.is_cpu or tensor.is_cuda) and is_freed(tensor):
        raise unstorable(path, "its memory has been freed. Materialise it, or leave it out")
    if memory_of(tensor) is None and encoder.dry_run:
        return encoder.add(
            path, (_DESCRIBED[tensor.dtype], tensor.shape, None, HOST, 0, box), 0, tensor
        )
    if memory_of(tensor) is None:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor, flags = tensor if memory_of(tensor) else tensor.cpu(), flags & ~STABLE
    # What lies in the gaps belongs to others, who may change it at any time.
    gaps = has_gaps(tensor.shape, tensor.stride())
    if not tensor.is_cuda:
        flags &= ~STABLE
    index = encoder.add(path, *_row(tensor, 0 if gaps else flags, box))

    def compact_unless_tied() -> None:
        if not encoder.is_tied(index):
            encoder.replace(index, *_row(_compacted(tensor), 0, box))

    if gaps and not encoder.dry_run:
        encoder.last_steps.append(compact_unless_tied)
    return index


def _is_scalar(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_plain and not tensor.dim() and tensor.dtype in _NUMBERS


def _encode_tensor(encoder: Encoder, tensor: torch.Tensor, path: str, depth: int) -> Any:
    if encoder.scalars is not None and _is_scalar(tensor):
        node = {"$item": 0, "dtype": dtype_name(tensor), "device": tensor.get_device()}
        encoder.scalars.append((tensor, node))
        return node
    kind = type(tensor)
    parameter = kind is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)
    flags = encoder.flags_of(tensor, parameter)
    index = add_tensor(encoder, tensor, path, flags, None)
    if index is None:
        if is_composite(tensor):
            return encode_composite(encoder, tensor, path, depth)
        index = _add_unusual_tensor(encoder, tensor, path, flags, None)
    return _node(encoder, tensor, index, parameter)


def _encode_shard(encoder: Encoder, tensor: torch.Tensor, path: str, depth: int) -> Any:
    found = box_of(tensor, path)
    assert found
    local, offset = found
    if local.shape != tensor.shape and not (encoder.trained or encoder.dry_run):
        raise unstorable(
            path,
            "this process holds only a shard of it. Save it with a Checkpointer on every rank, or "
            "gather it with full_tensor()",
        )
    parameter = isinstance(tensor, torch.nn.Parameter)
    flags = encoder.flags_of(tensor, parameter)
    box = (tensor.shape or (1,) * len(offset), offset)
    index = add_tensor(encoder, local, path, flags, box)
    if index is None:
        index = _add_unusual_tensor(encoder, local, path, flags, box)
    encoder.wholes[index] = tensor
    return _node(encoder, tensor, index, parameter)


def _node(encoder: Encoder, tensor: torch.Tensor, index: int, parameter: bool) -> Any:
    if parameter and encoder.dry_run:
        encoder.parameters.append(tensor)
    if encoder.in_module or not (parameter or tensor.requires_grad):
        return {"$tensor": index}
    return {"$tensor": index, "parameter": parameter, "requires_grad": tensor.requires_grad}


def _encode_subclass(encoder: Encoder, tensor: torch.Tensor, path: str, depth: int) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        if encoder.allows_unfilled:
            return None
        raise unstorable(path, "it is not initialised yet. Run a forward pass first")
    if is_composite(tensor):
        return encode_composite(encoder, tensor, path, depth)
    return _encode_tensor(encoder, tensor, path, depth)


def tensor_handler(kind: type) -> Handler | None:
    if kind in (torch.Tensor, torch.nn.Parameter):
        return _encode_tensor
    if issubclass(kind, torch.Tensor):
        return _encode_shard if is_dtensor(kind) else _encode_subclass
    if kind is torch.Size:
        return lambda e, v, p, d: {"$torch": ["size", list(v)]}
    if kind is TorchVersion:
        return lambda e, v, p, d: {"$torch": ["version", str(v)]}
    if kind in (torch.dtype, torch.device):
        return lambda e, v, p, d: {"$torch": [kind.__name__, str(v).removeprefix("torch.")]}
    return None


# ---- Loading ----


def decode_value(kind: str, value: Any) -> Any:
    if kind == "size" and type(value) is list:
        return torch.Size(value)
    if kind == "dtype" and isinstance(vars(torch)[value], torch.dtype):
        return vars(torch)[value]
    return TorchVersion(str(value)) if kind == "version" else torch.device(str(value))


def new_scalar(scalar: Scalar) -> torch.Tensor:
    """On the GPU again if it was there, since a number on the host rounds in other ways."""
    if not isinstance(scalar.number, (int, float, complex)):
        raise TypeError("a 0-d tensor holds no number")
    tensor = torch.tensor(scalar.number, dtype=_DTYPES[scalar.dtype], device="cpu")
    if scalar.device == HOST or not torch.cuda.is_available():
        return tensor
    # All ranks get rank 0's `extra`.
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_there = not is_rank and 0 <= scalar.device < torch.cuda.device_count()
    return tensor.cuda(scalar.device if is_there else None)


def allocate(size_bytes: int, device: int) -> tuple[Any, int]:
    where = "cpu" if device == HOST else f"cuda:{device}"
    buffer = torch.empty(size_bytes, dtype=torch.uint8, device=where)
    return buffer, buffer.data_ptr()


def view(buffer: torch.Tensor, offset_bytes: int, stored: Stored) -> torch.Tensor:
    dtype = _DTYPES.get(stored.dtype)
    if dtype is None or dtype.itemsize != stored.item_bytes:
        raise Error(
            f"cannot load {stored.name}: this PyTorch has no dtype {stored.dtype:.100}. Upgrade "
            "it, or leave the tensor out"
        )
    return torch.empty(0, dtype=dtype, device=buffer.device).set_(
        buffer.untyped_storage(), offset_bytes // dtype.itemsize, stored.shape, stored.strides
    )


def part_of(tensor: torch.Tensor, place: tuple[slice, ...]) -> torch.Tensor:
    return tensor.detach()[place]


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor)


def with_options(tensor: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    requires_grad = bool(options.get("requires_grad"))
    if options.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def copy(live: torch.Tensor, loaded: torch.Tensor) -> None:
    live = live.detach()
    for dimension, stride in enumerate(live.stride()):
        if stride == 0 and live.numel():
            live, loaded = live.narrow(dimension, 0, 1), loaded.narrow(dimension, 0, 1)
    words = {1: torch.uint8, 2: torch.int16}.get(live.element_size())
    if words and memory_of(live):
        live, loaded = live.view(words), loaded.view(words)
    with torch.inference_mode(live.is_inference()):
        _copy_in_pieces(live, loaded)


def _copy_in_pieces(live: torch.Tensor, loaded: torch.Tensor) -> None:
    """PyTorch changes a layout through a temporary on the GPU, for which there may be no room."""
    if live.is_cpu or live.nbytes <= _PIECE_BYTES:
        live.copy_(loaded)
        return
    longest = live.shape.index(max(live.shape))
    for halves in zip(live.chunk(2, longest), loaded.chunk(2, longest), strict=True):
        _copy_in_pieces(*halves)


def note_written(tensors: list[torch.Tensor]) -> None:
    """Tells autograd, which would otherwise trust the values that it saved before."""
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


# ---- Streams and generators ----


def _current_stream(device: int) -> int:
    """The private function makes no Stream, and so takes a tenth of the time."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(device) if raw else torch.cuda.current_stream(device).cuda_stream)


def streams(devices: set[int]) -> list[int]:
    """The current stream of each device, by ordinal, for use on any thread."""
    handles = [
        _current_stream(device) if device in devices else _LEGACY_STREAM
        for device in range(max(devices) + 1)
    ]
    # That handle means another stream on each thread. The legacy stream is ordered with them all.
    return [_LEGACY_STREAM if handle == _PER_THREAD_STREAM else handle for handle in handles]


def generator(value: Any) -> tuple[Any, Any] | None:
    return (value.get_state, value.set_state) if isinstance(value, torch.Generator) else None
