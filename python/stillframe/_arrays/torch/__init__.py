"""The array backend for PyTorch, with its modules, optimizers and process groups."""
