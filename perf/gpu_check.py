"""Run every `gpu` test and the GPU benchmarks within a time limit, and write one file of results.

Exit status: 1 if a target is missed, 2 without a GPU, 3 if a part failed or ran out of time.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hardware
from harness import baseline

from trainmark.accelerators.nvml import gpu_facts, offers_gpu

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("trainmark", "torch", "triton", "numba", "numpy", "torchvision", "timm")
# Our --model, the same network in torchvision and timm, the batch, and the timed steps.
TRAINING = {
    "gpu": ("resnet50", "resnet50", 256, 100),
    "cpu": ("torchvision:resnet18", "resnet18", 2, 5),
}
OUTPUT_KEPT = 20_000  # characters of a failure


def transfers(given):
    hardware.transfer_rows(rounds=1)


def traffic(given):
    tiny = {"copied": 2**16, "side": 32, "hpcg_side": 16, "seconds": 0}
    hardware.traffic_rows(given.device, **(tiny if given.device == "cpu" else {}))


def training(given):
    model, name, batch, steps = TRAINING[given.device]
    options = {"model": model, "batch_size": batch, "steps": steps, "device": given.device}
    (rate,) = hardware.ours("train", ["throughput"], **options)
    (given.scratch / "rate").write_text(str(rate))
    plain, _ = baseline("mixed_on_gpu" if given.device == "gpu" else "pytorch", name, batch, steps)
    hardware.print_ratio(f"{name}, batch {batch}, images/s, against eager", rate, plain, "2.0x")


def timm(given):
    _, name, batch, steps = TRAINING[given.device]
    rate = float((given.scratch / "rate").read_text())  # missing if `training` failed
    flags = ["--model", name, "--bench", "train", "--batch-size", batch, "--num-bench-iter", steps]
    flags += ["--img-size", 224]  # or it takes the size at which its weights are tested
    if given.device == "gpu":
        flags += ["--amp", "--channels-last", "--torchcompile"]
    else:
        flags += ["--device", "cpu", "--num-warm-iter", 1]
    output = hardware.output_of(sys.executable, given.timm_script, *flags, cwd=given.scratch)
    found = json.loads(output.rpartition("--result")[2])
    assert found.get("train_batch_size") == batch, found  # after an error it tries smaller ones
    theirs = found["train_samples_per_sec"]
    hardware.print_ratio(f"{name}, batch {batch}, images/s, against timm", rate, theirs, "1.0x")


def tests(given):
    # Most of their time goes in starting and compiling, so several share the GPU.
    workers = max(1, min(6, hardware.THREADS // 2))
    flags = ["-n", str(workers)] if given.device == "gpu" else ["--collect-only"]
    os.chdir(ROOT)
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-ra", "--tb=short"]
    os.execv(sys.executable, [*pytest, *flags])


# Each part's share of the time. What one leaves goes to the next, so the least certain come last.
PARTS = {"transfers": 35, "traffic": 125, "tests": 170, "training": 140, "timm": 110}


def why_not(name, given):
    if name == "timm" and not given.timm_script:
        return "timm's `benchmark.py` is not in its wheel, and `--timm-script` was not given"
    if name == "transfers" and given.device == "cpu":
        return "a CPU has no transfers"
    return None


def run_part(name, scratch, limit):
    """How it ended, and all that it printed."""
    command = [sys.executable, __file__, *sys.argv[1:], "--part", name, "--scratch", scratch]
    log = Path(scratch, f"{name}.log")
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, start_new_session=True, **streams)
    try:
        ending = f"failed with status {process.returncode}" if process.wait(limit) else "ok"
    except subprocess.TimeoutExpired:
        ending = "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # an agent ends its workers by itself
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return ending, log.read_text(errors="replace")


def judged(row, device):
    *_, ratio, target = (cell.strip().removesuffix("x") for cell in row.strip("| ").split("|"))
    verdict = "met" if float(ratio) >= float(target) else "missed"
    return f"{row} {verdict if device == 'gpu' else 'not judged'} |"


def heading(facts, device):
    def version(package):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(package)
        return "missing"

    yield "# GPU check\n"
    if device == "cpu":
        yield "**A rehearsal on the CPU: figures mean nothing, and tests are only listed.**\n"
    yield f"- Started: {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}"
    for card in facts["gpus"]:
        memory = f"{card['memory'] / 2**30:.0f}" if card["memory"] else "unknown"
        yield f"- Card: {card['name']}, {memory} GiB, limited to {card['power_limit_watts']} W"
    if facts["gpus"]:
        yield f"- Driver: {facts['gpu_driver']}, for CUDA {facts['gpu_driver_cuda']}"
    packages = ", ".join(f"{each} {version(each)}" for each in PACKAGES)
    yield f"- Versions: Python {platform.python_version()}, {packages}"


def check(given, facts):
    """The file is written again after each part, so that an interruption loses only that one."""
    top, failures = list(heading(facts, given.device)), []
    figures = ["\n| Measure | trainmark | Baseline | Ratio | Target | Verdict |", "|---" * 6 + "|"]
    endings = ["\n| Part | Seconds | Outcome |", "|---" * 3 + "|"]
    chosen = [name for name in PARTS if name in given.only]
    shares = {name: 0 if why_not(name, given) else PARTS[name] for name in chosen}
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for name, share in shares.items():
            start = time.monotonic()
            if share:
                deadline += given.minutes * 60 * share / sum(shares.values())
                print(f"{name}, for at most {deadline - start:.0f} s", file=sys.stderr)
                ending, output = run_part(name, scratch, deadline - start)
                lines = output.strip().splitlines()
                if ending != "ok":
                    failures.append(f"\n## {name} {ending}\n\n````\n{output[-OUTPUT_KEPT:]}\n````")
                if name == "tests":
                    ending += f"; {''.join(lines[-1:]).strip('= ')}"
                    skips = (line for line in lines if line.startswith("SKIPPED"))
                    ending += "".join(f"; {line}" for line in skips)
                rows = (line for line in lines if line.startswith("| ") and line.endswith("x |"))
                figures += [judged(row, given.device) for row in rows]
            else:
                ending = f"not run: {why_not(name, given)}"
            endings.append(f"| {name} | {time.monotonic() - start:.0f} | {ending} |")
            text = "\n".join([*top, *figures, *endings, *failures, ""])
            given.output.write_text(text, encoding="utf-8")
    print("\n".join([*figures, *endings, f"\nWritten to {given.output}"]))
    return 3 if failures else int(any(row.endswith("missed |") for row in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument(
        "--timm-script", type=lambda text: Path(text).resolve(), help="timm's benchmark.py"
    )
    parser.add_argument("--device", choices=TRAINING, default="gpu", help="cpu is a rehearsal")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=9.7, help="for all the parts together")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part:
        return globals()[given.part](given)
    facts = gpu_facts()
    if given.device == "gpu" and not offers_gpu(facts, os.environ):
        parser.exit(2, "There is no NVIDIA GPU here. `--device cpu` rehearses the script.\n")
    if given.timm_script and not given.timm_script.is_file():
        parser.error(f"{given.timm_script} is not a file.")
    if not given.output.parent.is_dir():
        parser.error(f"{given.output.parent} is not a folder.")
    if "timm" in given.only and "training" not in given.only:
        parser.error("The part `timm` is compared with `training`, so name both.")
    return check(given, facts)


if __name__ == "__main__":
    sys.exit(main())
