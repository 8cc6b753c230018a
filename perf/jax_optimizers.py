"""JAX with Optax, against our own formulas, which run where it is not installed."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from harness import alternate, ours, print_header, print_row

CASES = {
    "trivial": {"batch_size": 4, "steps": 200},  # nearly all update
    "llama_tiny": {"steps": 40},
    "gpt2": {"layers": 2, "batch_size": 1, "steps": 3},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    arguments = parser.parse_args()
    print_header("Model", "Optax, per second", "Formulas", "Ratio")
    with tempfile.TemporaryDirectory() as hidden:
        Path(hidden, "optax.py").write_text("raise ImportError")
        for model in arguments.models:
            run = partial(ours, model=model, framework="jax", warmup=2, **CASES[model])
            sides = {"optax": run, "formulas": partial(run, env={"PYTHONPATH": hidden})}
            optax, formulas = (rate for rate, _ in alternate(sides, arguments.rounds).values())
            print_row(model, f"{optax:.1f}", f"{formulas:.1f}", f"{optax / formulas:.2f}x")
