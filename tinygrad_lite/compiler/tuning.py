"""The compiler's heuristic constants. They decide a program's speed and rounding, and never what it computes."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Tuning:
    """Thresholds and cost estimates, by the stage that uses them. Cycles are those of `ir.costs`."""

    # Tracing.
    # Rows of a while loop's tape that are never written cost only address space, so it starts as large as these allow.
    first_tape_bytes: int = 64 * MIB
    most_first_tape_rows: int = 4096
    # Within another region a tape is copied whole onto that region's own, so there it starts this small.
    fewest_tape_rows: int = 16
    # The most elements that are stacked over a loop's iterations, only to be added up in one quick sum afterwards.
    largest_stacked_for_sum: int = 1 << 24
    # A table is multiplied before its rows are gathered if each row is gathered this often on average.
    gathers_per_table_row: int = 4
    # A scatter adds its rows one after another, so its rounding grows with their number. Longer ones use float64.
    longest_float32_scatter: int = 65_536
    # How deep a tree of additions is searched for sparse updates. The search is repeated for each addition.
    deepest_sparse_sum: int = 8
    # A polymorphic program takes extents up to these factors from the ones that it was tuned for. Beyond them, its sums
    # would be too long to be accurate, or its threads have too little to do.
    most_growth: int = 8
    most_shrinkage: int = 32

    # Lowering.
    # Compile time grows faster than a kernel's length, which these bound for inlining and for fusion.
    longest_inlined: int = 200
    longest_fused: int = 250
    # This many quick operations on one array are cheaper to recompute for each user than to store and load.
    longest_recomputed: int = 4
    # What a convolution's layout costs later kernels, as a factor. Pooling cannot use whole vectors along a spatial
    # axis, and with the batch fastest, every matmul of the backward pass fills its vectors whatever the channels.
    spatial_layout_cost: float = 1.6
    other_layout_cost: float = 1.25
    # A table this large no longer fits in a core's own caches, so the next batch's rows are prefetched.
    prefetched_table_bytes: int = 2 * MIB
    # If they are not known yet, a gather prefetches this many rows ahead, which covers the latency of memory.
    gather_prefetch_rows: int = 16
    # The C library works a lane at a time, so on more elements NumPy's vector loops are quicker.
    largest_for_c_library: int = 256
    # A rank sort compares all pairs, so on a longer axis NumPy's merge sort or radix sort is quicker.
    longest_rank_sort: int = 128
    # On more elements in all, sparing the call to NumPy counts for little, and only a very short axis still gains.
    few_to_sort: int = 1024
    longest_of_many_rank_sorts: int = 16
    # A product is the end of a prefix scan. On more elements, NumPy saves more by not storing the rest than it costs.
    largest_native_prod: int = 4096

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
    # In transfers: an array that is in no cache, and that every thread must load in full.
    cold_replication_cost: float = 0.25
    # In transfers: threads that divide an array within a page keep taking cache lines from each other.
    false_sharing_write_cost: float = 2
    false_sharing_read_cost: float = 0.5
    # Two kernels leave each thread much the same elements if the spans that they divide differ by at most this part.
    span_tolerance: float = 0.3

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
    # It also widens the masked end of a symbolic extent, which must be this long for that to count for little.
    shortest_interleaved: int = 256
    # A matmul prefetches the next rows of an operand this large, which is unlikely to be in a core's own caches.
    prefetched_operand_bytes: int = 256 * KIB

    # Prepacking.
    # Fewer weights stay in a core's own caches whatever their layout, and take microseconds to pack at each call.
    smallest_prepacked: int = 8192
    # A single row needs no packing at all, and gains from it only if its weights come from beyond those caches.
    smallest_prepacked_for_one_row: int = 1 << 18
    # With more rows on a panel, the wait for it is too small a part to be worth a prefetch in the inner loop.
    most_prefetching_rows: int = 256
    # Winograd's transforms cost as much as they save with fewer channels, and its larger weights with fewer tiles.
    winograd_channels: int = 32
    winograd_tiles: int = 9

    # Memory planning.
    # Buffers that threads divide differently keep apart, unless the arena is this large and would grow by this factor.
    small_arena_bytes: int = 8 * MIB
    arena_growth: float = 1.2

    # The cache on disk.
    # A kernel takes about 2 KiB, so this holds the code of hundreds of models.
    disk_cache_bytes: int = 64 * MIB
    # Compiling this much code takes far longer than listing a full cache, which may outgrow its limit by as much.
    bytes_between_evictions: int = MIB

    # The runtime.
    # Programs are kept for graphs that come again. Each holds machine code, but no data.
    cached_programs: int = 128
    # A `While` returns to Python after a few milliseconds, so that Ctrl-C can end it.
    cycles_between_polls: int = 10_000_000
    # A plan is timed for long enough that its medians settle.
    profile_seconds: float = 0.2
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
