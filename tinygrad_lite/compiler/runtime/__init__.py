"""The runtime: command buffers, their executor, the thread pool and the profiler."""
