"""The benchmark: stillframe, its peers and the raw disk, in one run. See docs/performance.md."""
