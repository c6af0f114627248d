"""Storage for torch.distributed.checkpoint. See docs/guides/dcp.md."""

from stillframe._adapters.dcp.reader import Reader
from stillframe._adapters.dcp.writer import Writer

__all__ = ["Reader", "Writer"]
