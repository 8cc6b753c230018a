"""Run as `gpu_kernels.py interpret|compile|cuda`. Triton reads its mode once, when imported."""

import sys
from functools import partial

import numpy as np
import torch

from trainmark.benchmarks.hardware.halo import Box
from trainmark.benchmarks.hardware.hpcg.orderings import by_points
from trainmark.benchmarks.hardware.hpcg.problem import generate_levels
from trainmark.benchmarks.hardware.hpcg.solver import Solver
from trainmark.benchmarks.hardware.stencil import Grid
from trainmark.kernels import gpu, gpu_programs
from trainmark.kernels.cpu import CpuKernels
from trainmark.kernels.gpu import LANES, GpuKernels
from trainmark.timing.communicator import SINGLE_PROCESS

PROGRAMS = ("sweep", "forward", "backward", "multiply", "restrict")
TYPES = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


def answers(kernels):
    wide = gpu.STRIP_WIDTH  # so that a second strip begins
    for side, sweeps, dtype in [(4, 2, "float64"), (19, 3, "float32"), (wide, 2, "float64")]:
        grid = Grid(Box((side, side), SINGLE_PROCESS), kernels, dtype, sweeps)
        kernels.replayable(grid.run_pass)()
        yield grid.take_cells()
    # Two levels, whose colours fill more than a block, and a few lanes.
    problems = generate_levels((12, 8, 12), SINGLE_PROCESS)[:2]
    solver = Solver(problems, kernels, partial(by_points, lanes=LANES))
    yield np.array(solver.solve(1))
    yield kernels.download(solver.finest.x)


def compare(device):
    if device == "cpu":  # the interpreter is slow, and a small grid must still cross strips
        gpu.STRIP_WIDTH = 32
    for got, wanted in zip(answers(GpuKernels(device)), answers(CpuKernels()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=100 * np.finfo(got.dtype).eps)


def compile_for_sm_90():
    """With the arguments that the real callers give."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    compiled = {}

    def instead_of_running(program, *arguments, **_):
        given = dict(zip(program.arg_names, arguments, strict=True))
        constants = {name: value for name, value in given.items() if name.isupper()}
        signature = {
            name: "constexpr" if name in constants else TYPES.get(getattr(value, "dtype", 0), "i32")
            for name, value in given.items()
        }
        if (key := (program.__name__, str(signature), str(constants))) not in compiled:
            aligned = {  # as a launch tells the compiler
                (index,): [["tt.divisibility", 16]]
                for index, (name, value) in enumerate(given.items())
                if torch.is_tensor(value) or name == "pitch"
            }
            source = ASTSource(program, signature, constants, aligned)
            compiled[key] = triton.compile(source, target=GPUTarget("cuda", 90, 32))
            assert compiled[key].asm["cubin"]
            assert ("f32" in compiled[key].asm["ptx"]) == ("*fp32" in signature.values()), key
            assert program.__name__ != "sweep" or "st.global.v" in compiled[key].asm["ptx"]

    for name in PROGRAMS:
        program = getattr(gpu_programs, name)
        program.run = partial(instead_of_running, program)
    kernels = GpuKernels("cpu")
    kernels.dot = lambda *_: 1.0  # nothing has run, so the real ones would be 0
    list(answers(kernels))
    assert {name for name, *_ in compiled} == set(PROGRAMS)


if __name__ == "__main__":
    modes = {"interpret": partial(compare, "cpu"), "cuda": partial(compare, "cuda")}
    modes.get(sys.argv[1], compile_for_sm_90)()
