"""Storage for torch.distributed.checkpoint. See docs/dcp.md."""

from ._dcp_reader import Reader
from ._dcp_writer import Writer

__all__ = ["Reader", "Writer"]
