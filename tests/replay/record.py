"""Record the runs that the tests replay, with the trainmark of the given interpreter.

    python tests/replay/record.py .venv/bin/python tests/replay
    python tests/replay/record.py RELEASED/.venv/bin/python tests/released --everything

Each run that is no import has the label `case`. This machine's paths and host name are replaced.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TINY = "--model trivial --dataset cifar10 --batch-size 4 --warmup 1"
IMAGES = "--model trivial --data images --image-size 8 --batch-size 4 --optimizer sgd --warmup 1"
MAKE_IMAGES = "data make images --images 8 --validation-images 4 --classes 2"

RUNS = {
    "repeats": f"run {TINY} --steps 12 --repeats 2 --price-per-hour 3 --monitor-rate 2",
    "evaluation": f"run {IMAGES} --steps 5 --eval-every 3 --checkpoint-dir built_in --no-monitors",
    "ranks": f"run {TINY} --steps 4 --devices 2 --no-monitors",
    "hardware": "run stencil2d --size 64 --max-time 0.2 --no-monitors",
    "failed": "run --model model.py:broken --warmup 1 --steps 5 --no-monitors",
    "watch": "watch -- sleep 0.3",
}
FILES = {
    "model.py": """
import torch

class Broken(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        assert self.calls < 5, "broken on purpose"
        return super().forward(x)

def build(kind=torch.nn.Linear):
    return kind(4, 3), (torch.randn(8, 4), torch.randint(3, (8,)))

def broken():
    return build(Broken)
""",
    "loop.py": """
import time, trainmark

with trainmark.monitor("loop", unit="images", warmup=1, label={"case": "monitor"}) as run:
    for _ in range(6):
        time.sleep(0.03)
        run.step(8)
    with run.phase("eval"):
        time.sleep(0.05)
""",
    "horovod.log": """Model: resnet50
Batch size: 32
Number of GPUs: 4
Iter #0: 100.0 img/sec per GPU
Iter #1: 102.0 img/sec per GPU
Img/sec per GPU: 101.0 +-2.0
Total img/sec on 4 GPU(s): 404.0 +-7.8
""",
    "perfkit.json": """{"metric": "Training synthetic data", "value": 212.5, \
"unit": "images/sec", "timestamp": 1500000000.0, "test": "tensorflow", "run_uri": "0a1b2c3d", \
"labels": "|model:resnet50|,|batch_size:64|,|num_gpus:1|,|precision:float32|,|cloud:GCP|"}
""",
    "suite.yaml": """
name: nightly
labels: {case: suite}
runs:
  - {benchmark: train, model: "model.py:build", optimizer: adam, warmup: 1, steps: 3,
     checkpoint_dir: own_model, no_monitors: true}
gates:
  - {metric: steps, min: 1}
""",
}


def record(python, everything):
    def run(*words):
        done = subprocess.run([python, *words], cwd=scratch, capture_output=True, text=True)
        print(*words, "->", done.returncode, done.stderr[-300:] if done.returncode else "")

    def trainmark(command):
        run("-m", "trainmark", *command.split())

    scratch = Path(tempfile.mkdtemp())
    for name, text in FILES.items():
        (scratch / name).write_text(text)
    trainmark(MAKE_IMAGES)
    for case, command in RUNS.items():
        first, dashes, program = command.partition(" -- ")
        trainmark(f"{first} --label case={case}{dashes}{program}")
    run("loop.py")
    trainmark("import horovod.log")
    if everything:
        trainmark("import perfkit.json")
        trainmark("suite suite.yaml")
        trainmark(RUNS["repeats"].replace("--repeats 2", "--repeats 3") + " --results other")
        trainmark("baseline save baseline.json latest --note released --results other")
    return scratch


def keep(python, scratch, out, everything):
    hidden = {str(scratch): "/home/user/project", str(Path(python).parents[2]): "/opt/trainmark"}
    hidden |= {sys.base_prefix: "/opt/python", platform.node(): "node1"}
    hidden |= {platform.platform(): "Linux-x86_64"}
    names = {"trainmark-results": "store"}
    if everything:
        names |= {name: f"checkpoints/{name}" for name in ("built_in", "own_model")}
        shutil.copy(scratch / "baseline.json", out)
    for source, name in names.items():
        shutil.rmtree(out / name, ignore_errors=True)
        shutil.copytree(scratch / source, out / name, ignore=shutil.ignore_patterns(".*"))
    for file in out.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".log"):
            text = file.read_text()
            for private, neutral in hidden.items():
                text = re.sub(rf"(?<!\w){re.escape(private)}(?!\w)", neutral, text)
            file.write_text(text)


if __name__ == "__main__":
    python, everything = str(Path(sys.argv[1]).absolute()), "--everything" in sys.argv
    scratch = record(python, everything)
    keep(python, scratch, Path(sys.argv[2]), everything)
    shutil.rmtree(scratch)
