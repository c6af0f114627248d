"""What the scenarios share: the workload, the clocks, the servers and the tables."""
