"""The benchmarks of the machine itself: bandwidth, matmul, stencil2d and hpcg."""
