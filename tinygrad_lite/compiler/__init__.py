"""From NumPy expressions to vector code. The compiler knows nothing of gradients, layers or optimizers.

`trace` records a graph, `lower` makes kernels of it, `passes` fuse, tile and place them, `parallel` shards them,
`codegen` emits machine code, and `runtime` runs it. `ir` has the types that they exchange, `tuning` their heuristic
constants, and `pipeline` their order.
"""
