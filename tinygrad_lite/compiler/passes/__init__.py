"""Passes over kernels, and the cost model that guides them."""
