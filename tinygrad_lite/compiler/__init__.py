"""From NumPy expressions to vector code. The compiler knows nothing of gradients, layers or optimizers.

`recorder` traces and `simplify` rewrites a `graph`; `lower` makes `kernels` of it, which `fuse` merges, `strands` cuts
for threads, `tiling` arranges and `memory` places; `codegen` emits them. `program` puts these stages together, and
`run` runs the result.
"""
