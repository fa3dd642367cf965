"""The compiler's heuristic constants. Any values give correct programs; these were measured to give quick ones."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Tuning:
    """Thresholds and cost estimates, by the stage that uses them. Cycles are those of `ir.costs`."""

    # Lowering.
    # The C library works a lane at a time, so on more elements NumPy's vector loops are quicker.
    largest_for_c_library: int = 256

    # Updates in place.
    # Up to this fraction of an array is saved or logged to spare a copy of it. Each element takes several accesses.
    largest_saved_fraction: float = 0.25
    # A scatter that fills less of its array than this is added in place. A denser one is quicker to add as a whole.
    sparse_fraction: float = 0.125

    # The cost of a kernel on one core.
    # Calling a kernel and loading its addresses.
    call_cycles: int = 30
    # Setting up a transposed copy, and copying one element.
    transpose_cycles: int = 200
    transpose_cycles_per_element: float = 0.4
    # State of more elements costs double to transpose: each thread has some rows in its cache, and would read all.
    large_state: int = 32 * 1024
    # With fewer elements, gathering across an array's layout beats a transposed copy.
    smallest_transposed: int = 256
    # Code of fewer instructions is cheap enough to compile several times over, for unrolling.
    short_code: int = 12

    # The cost of using several cores.
    # Handing out work and waiting for it.
    fork_join_cycles: int = 3000
    # Ending a region early costs more, since its shards wait for the slowest and start again with cold caches.
    barrier_cycles: int = 4800
    # Fetching from another core's cache.
    transfer_cycles_per_byte: float = 0.15
    # In transfers: a partial result is also stored and loaded again.
    partial_result_cost: float = 1.5
    # In transfers: an input that every shard reads stays in every cache, where it only takes up room.
    replication_cost: float = 0.125

    # The partitioner.
    # The least work for each shard, over all of its regions. Less would not repay keeping another core awake.
    shard_cycles: int = 25_000
    # The same for each thread that takes whole batches, which must first be given its own memory and arguments.
    batch_thread_cycles: int = 200_000
    # The same for each thread beyond the second that shares one kernel.
    worksharing_thread_cycles: int = 8000
    # More shards than cores even out the load, but each adds partial results to combine.
    shards_per_core: int = 4
    # A number of shards is tried only if it divides an extent of the kernels that do this much of the work.
    divisible_fraction: float = 0.5
    # How many numbers of shards are planned in full and compared. Each takes time to compile.
    compared_plans: int = 3
    # Each shard of a loop reads all the weights in every iteration, so it needs this many rows to use them on.
    loop_shard_rows: int = 4
    # A kernel of fewer points joins a region that it depends on, but starts none.
    region_start_points: int = 4096

    # Split reductions.
    # Rounding error grows with the terms in one accumulator. These bounds match the accuracy of eager code.
    longest_sum: int = 256
    longest_dot: int = 4096

    # Tiling and packing.
    # A matmul's right operand is taken a panel at a time if it is larger than the first-level cache.
    first_level_cache_bytes: int = 32 * KIB
    # An operand is packed if a panel of it would block more of the second-level cache than this,
    panel_cache_bytes: int = 512 * KIB
    # and if this many rows or columns use it, which repays the copy.
    panel_reuse: int = 96
    # Interleaving vectors hides the latency of a dependency chain at least this long,
    interleave_latency: int = 70
    # but multiplies the code, so a kernel must take this long to repay the time to compile it.
    interleave_cycles: int = 5000

    # The runtime.
    # A waiting thread yields its core every few microseconds, and an idle worker sleeps after a few hundred.
    spins_to_yield: int = 128
    spins_to_sleep: int = 16384
    # Steps this long gain from threads on any machine, so they are not tried on one thread.
    surely_parallel_seconds: float = 5e-3
    # Trials of the other thread count are at least this far apart, so that they cost about a hundredth.
    steps_between_trials: int = 400
    seconds_between_trials: float = 0.1
    # A trial must take less than this fraction of the usual time, so that noise does not cause a switch.
    trial_margin: float = 0.95


TUNING = Tuning()
