description: PerfKit's hardware tests, and the peak of matrix products.
runs:
  - benchmark: bandwidth
  - benchmark: matmul
  - benchmark: stencil2d
  - benchmark: hpcg
