"""Language models on a CPU: `speed` against a transformers loop, and `memory` against `plan`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import alternate, baseline, ours, print_header, print_row

from trainmark.models.registry import find_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))

SHARDED = {"model": "smollm2_135m", "sequence_length": 256, "batch_size": 1}
ON_FOUR = [
    SHARDED | {"strategy": "sharded"},
    {"model": "llama3_1b", "layers": 2, "classes": 32_000, "sequence_length": 256}
    | {"strategy": "sharded", "tensor_parallel": 2, "activation_checkpointing": "selective"},
]
ALONE = [
    SHARDED,
    {"model": "qwen3_0.6b", "layers": 2, "lora": 16, "precision": "bf16"},
    {"model": "gpt2", "batch_size": 2, "accumulate": 2, "sequence_length": 256}
    | {"activation_checkpointing": "full"},
    {"model": "hf:google-t5/t5-small", "sequence_length": 512, "batch_size": 2},
    {"model": "resnet50", "batch_size": 8},
]


def config_folder(parent, name, length, layers=None):
    """The same model, as transformers describes it."""
    model, folder = find_model(name), Path(parent, name)
    (shape,) = model.arguments
    fields = {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "num_hidden_layers": layers or model.depth,
        "vocab_size": model.vocabulary,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.ffn,
        "tie_word_embeddings": shape.tied,
        "length": length,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def speed(scratch, rounds):
    plain = partial(baseline, "transformers_loop", environment={"CUDA_VISIBLE_DEVICES": ""})
    print_header("Model", "Plain tokens/s", "Ours", "Ratio", "Plain peak", "Ours", "Ratio")
    for name, layers, batch, length, steps in [
        ("smollm2_135m", None, 2, 512, 3),
        ("qwen3_0.6b", 2, 1, 2048, 1),
    ]:
        folder = config_folder(scratch, name, length, layers)
        options = {"batch_size": batch, "sequence_length": length, "steps": steps, "warmup": 2}
        run = partial(ours, device="cpu", layers=layers, **options)
        title = f"`{name}{f' --layers {layers}' if layers else ''}`, {batch} × {length:,}"
        contenders = {
            "plain": partial(plain, folder, batch, steps),
            title: partial(run, model=name),
        }
        if not layers:
            contenders["The same through `hf:`"] = partial(run, model=f"hf:{folder}")
        found = alternate(contenders, rounds)
        plain_rate, plain_peak = found.pop("plain")
        for title, (rate, peak) in found.items():
            rates = f"{plain_rate:.0f}", f"{rate:.0f}", f"{rate / plain_rate:.2f}x"
            peaks = f"{plain_peak / 2**30:.2f} GiB", f"{peak / 2**30:.2f} GiB"
            print_row(title, *rates, *peaks, f"{peak / plain_peak:.2f}x")


def flags_of(options):
    return [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def plan(options):
    command = [sys.executable, "-m", "trainmark", "plan", "--json", *flags_of(options)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def memory(scratch, rounds):
    from in_process import job_for, on_four_ranks, peak_of_tensors, train

    def peak(options, *where):
        return peak_of_tensors(lambda: train(job_for(*where, **options), steps=2, lr=1e-4))

    def measure_ranks(own_plan, communicator):
        peaks = [max(communicator.exchange(peak(each, own_plan, communicator))) for each in ON_FOUR]
        Path(scratch, f"{communicator.rank}.json").write_text(json.dumps(peaks))

    on_four_ranks(measure_ranks, scratch)
    on_four, alone = json.loads(Path(scratch, "0.json").read_text()), list(map(peak, ALONE))
    print_header("Run", "Real peak of tensors", "`plan`", "Ratio")
    cases = [*ALONE, *(each | {"devices": 4} for each in ON_FOUR)]
    for options, real in zip(cases, alone + on_four, strict=True):
        total = plan(options | {"device": "cpu"})["memory"]["total"]
        sizes = f"{real / 2**20:,.0f} MiB", f"{total / 2**20:,.0f} MiB"
        print_row(f"`{' '.join(flags_of(options)[1:])}`", *sizes, f"{total / real:.2f}x")
    whole_batch = peak(SHARDED | {"batch_size": 4})
    start = time.perf_counter()
    plan({"model": "llama3_70b", "devices": 64, "strategy": "sharded", "gpu_model": "H100"})
    print(
        f"\nThe largest of four sharded ranks holds {on_four[0] / whole_batch:.2f}x what one "
        f"process does with the same global batch, and {on_four[0] / alone[0]:.2f}x what it does "
        f"with one rank's batch. `plan` takes {time.perf_counter() - start:.0f} s for "
        "`llama3_70b` on 64 H100s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        globals()[arguments.part](folder, arguments.rounds)
