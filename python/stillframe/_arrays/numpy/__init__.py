"""The array backend for NumPy."""
