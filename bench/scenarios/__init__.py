"""What the benchmark measures: one module for each scenario that parts.py lists."""
