"""A matrix product in PyTorch, and its check."""

import torch

from trainmark.benchmarks.hardware.figures import Task

# Each one's type, and the relative error that it may make. fp32's would not let TF32 pass.
FORMATS = {
    "fp64": (torch.float64, 1e-12),
    "fp32": (torch.float32, 3e-5),
    "tf32": (torch.float32, 3e-3),
    "bf16": (torch.bfloat16, 2e-2),
    "fp16": (torch.float16, 4e-3),
}


def has_onednn_route(precision: str, device: str) -> bool:
    """Convolutions use oneDNN, while `torch.mm` gives fp32 to a BLAS: on AMD, at half the speed."""
    is_built_in: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return is_built_in and (precision, device) == ("fp32", "cpu")


def product(side: int, precision: str, device: str, ranks: int, onednn: bool = False) -> Task:
    """Of random matrices, since zeros would spare the device power and flatter it."""
    dtype, tolerance = FORMATS[precision]
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    a, b, out = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(3))
    # Freivalds' check: one vector through the factors, and through their product.
    probe = torch.randn(side, dtype=torch.float64, device=device)
    wanted = a.double() @ (probe @ b.double())
    transposed = b.t()  # as a dense layer's weights are

    factors = (a.to_mkldnn(), b.to_mkldnn()) if onednn else None

    def step() -> None:
        nonlocal out
        if factors:
            out = torch.nn.functional.linear(*factors)
        else:
            torch.mm(a, transposed, out=out)

    def check() -> str | None:
        error = float((out.to_dense().double() @ probe - wanted).norm() / wanted.norm())
        out.zero_()
        return None if error <= tolerance else f"The product is off by {error:.2g} of its size."

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return Task(step, wait, check, 2 * side**3 * ranks / 1e9)
