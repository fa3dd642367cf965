"""Parallelization: how work is sharded among threads."""
