"""The workloads' sizes on a GPU, and their stand-ins without one."""

import json
from dataclasses import asdict, dataclass, replace

KINDS = ("reference", "large", "full", "small")
BYTES_PER_PARAMETER = 12  # fp32, with AdamW's two moments
LARGE_BYTES, LARGE_STAND_IN_BYTES = 60e9, 0.35e9
COEXISTING = 2  # a snapshot is removed only once the next is durable
DISK_SHARE = 0.96
GPU_SHARE = 0.45  # gradients, bf16 weights and activations need the rest


@dataclass(frozen=True)
class Shape:
    """A GPT-2, and its batch."""

    kind: str
    layers: int
    width: int
    heads: int
    rows: int
    length: int
    vocabulary: int = 50257
    positions: int = 1024
    micro_batches: int = 1
    gpu_share: float = 0  # of its memory, which ballast fills up to

    def state_bytes(self) -> int:
        embeddings = self.vocabulary + self.positions + 2
        layer = 12 * self.width + 13
        return BYTES_PER_PARAMETER * self.width * (embeddings + self.layers * layer)

    def to_argument(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_argument(text: str) -> "Shape":
        return Shape(**json.loads(text))

    def __str__(self) -> str:
        rows = self.micro_batches * self.rows
        return (
            f"GPT-2 with {self.layers} layers of {self.width}, {rows} x {self.length} tokens, "
            f"{self.state_bytes() / 1e9:.2f} GB of state"
        )


ON_GPU = {
    "reference": Shape("reference", 36, 1280, 20, 8, 1024),
    "large": Shape("large", 0, 2560, 20, 1, 1024),
    "full": Shape("full", 30, 2560, 20, 2, 1024, micro_batches=7, gpu_share=0.9),
    "small": Shape("small", 8, 768, 12, 2, 1024),
}
STAND_INS = {
    "reference": Shape("reference", 6, 384, 6, 1, 32, vocabulary=4096),
    "large": Shape("large", 0, 512, 8, 1, 8, vocabulary=4096, positions=8),
    "full": Shape("full", 8, 512, 8, 1, 8, vocabulary=4096, positions=8, micro_batches=7),
    "small": Shape("small", 2, 128, 2, 1, 32, vocabulary=1024, positions=32),
}


def choose(kind: str, gpu_bytes: int, free_disk_bytes: int) -> Shape:
    """The large one gets as many layers as the disk and the GPU allow."""
    shape = (ON_GPU if gpu_bytes else STAND_INS)[kind]
    if kind != "large":
        return shape
    most = min(LARGE_BYTES, gpu_bytes * GPU_SHARE) if gpu_bytes else LARGE_STAND_IN_BYTES
    most = min(most, free_disk_bytes * DISK_SHARE / COEXISTING)
    layer_bytes = replace(shape, layers=1).state_bytes() - shape.state_bytes()
    return replace(shape, layers=max(1, int((most - shape.state_bytes()) / layer_bytes)))
