"""Matrix products (GEMM): the register tile, the packing of weights, and the microkernels."""
