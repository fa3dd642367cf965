"""The intermediate representations: the graph and the kernels, with their printers and verifiers."""
