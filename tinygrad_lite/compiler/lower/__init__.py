"""Lowering: from the graph's ops to kernels, which are loop nests."""
