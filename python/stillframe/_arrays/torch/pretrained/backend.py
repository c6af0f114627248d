"""Each name that the core asks for, from the file that has it."""

# ruff: noqa: F401
from stillframe._arrays.torch.pretrained.imported import fit_imported
from stillframe._arrays.torch.pretrained.record import Record
