"""The adapter behind stillframe.dcp, for torch.distributed.checkpoint (DCP)."""
