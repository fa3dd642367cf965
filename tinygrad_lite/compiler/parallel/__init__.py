"""Parallelization: how work is sharded among threads. Start at `partitioner.partition`."""
