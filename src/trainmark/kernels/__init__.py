"""The hardware benchmarks' kernels: Numba on the CPU, Triton on the GPU."""
