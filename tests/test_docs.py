"""What the pages show is taken from them, parsed and, where this machine can, run."""

import ast
import dataclasses
import gzip
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sshd
import yaml
from pages import PAGES, PROGRAMS, Page
from support import COMMAND, cli, run_ok

import trainmark
from trainmark.cli.compare import side_spec
from trainmark.cli.main import app
from trainmark.core.result import Metric, Result
from trainmark.gates.baselines import save_baseline
from trainmark.gates.files import load_gates
from trainmark.spec import LISTED_BENCHMARKS, make_spec
from trainmark.store import Store
from trainmark.suites.file import SuiteOverrides, read_suite
from trainmark.tf_cnn import benchmark_cnn
from trainmark.tf_cnn.main import flag_values

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# What a command may need that a test has not, and the words that show it.
CANNOT_RUN = {
    "a GPU": r"--gpus |--gpu-clocks|--device gpu",
    "a container engine": r"--image ",
    "a cloud": r"--ec2 |--upload |^trainmark cloud ",
    "a download": r"--with |--framework mxnet|^trainmark data get ",
    "a git repository, which tests/commits has": r"--commit |^trainmark bisect ",
    "a cluster": r"^srun |--rendezvous |--worker_hosts",
}
SYNOPSIS = r"(^| )\[?(DIR|FILE|RUN)\b"  # the reader fills it in
NOT_IN_A_SPEC = ("json", "results", "budget", "gates", "junit", "markdown")

SHORT = ["--batch-size", "4", "--steps", "2"]
SHORTER = {
    "train": SHORT,
    "input": SHORT,
    "allreduce": ["--steps", "2"],
    "bandwidth": ["--size", "1M", "--iterations", "1"],
    "matmul": ["--size", "64", "--steps", "2"],
}
SMALLER = {
    "--batch-size": "4",
    "--steps": "2",
    "--accumulate": "2",
    "--images": "12",
    "--validation-images": "4",
    "--classes": "2",
    "--loader-threads": "1",
    "--nproc-per-node": "1",
    "-n": "1",
    "--frameworks": "torch,jax",
    "--runtime": "0.1",
    "--eval-every": "2",
    "--lr-warmup": "1",
    "--epochs": "1",
    "--target-accuracy": "0.001",
    "--learning-rate": "0.01",
    "--python": sys.prefix,
}
SIZES = {"allreduce": "1k:2k", "stencil2d": "64,128", "hpcg": "16"}

STORED = {"1a2b3c4": "20260101-093012-000000000", "5d6e7f8": "20260102-000000-000000000"}
SCRIPT = "for _ in range(3): print('speed: 100 img/s, took time: 5')\n"
MODEL = "import torch\ndef build(): return torch.nn.Linear(4, 3), torch.randn(8, 4)\n"
LOG = "Epoch[0] Batch [{}]\tSpeed: {} samples/sec\n"
# What the Python blocks take as given.
PRELUDE = """import re, time, pytest, trainmark
loader = [([0] * 4, None)] * 3
train_step = evaluate = lambda *batch: time.sleep(0.001)
"""


def rate_of_100():
    spec = make_spec("train", {"model": "resnet50"}).to_record()
    facts = {"started": "2026-01-01T00:00:00Z", "benchmark": "train", "status": "ok"}
    metrics = {"throughput": Metric(100.0, "images/s", "higher")}
    return Result(id="20260101-000000-0", spec=spec, requested=spec, metrics=metrics, **facts)


def own_words(words):
    """Without a launcher's."""
    return words[next(index for index, word in enumerate(words) if word in PROGRAMS) :]


def check_flags(words):
    """For a command that is not whole: it exists, and has these flags."""
    _, (*_, command), rest = app.parse_commands(words[1:])
    assert command is not app or rest[0].startswith("-"), words
    flags = [word for each in rest for word in re.findall(r"^\[?(--[\w-]+)", each)]
    if flags := set(flags) - {"--help", "--help-all", "--version"}:
        known = {name for each in command.assemble_argument_collection() for name in each.names}
        assert flags <= known, words


def parse(words):
    """Raises where the command would refuse these words."""
    if words[0] == "tf_cnn_benchmarks":
        values = flag_values()
        assert values(words) == words[:1]
        benchmark_cnn.setup(benchmark_cnn.make_params_from_flags(values))
        return
    _, bound, _ = app.parse_args(words[1:], exit_on_error=False, print_error=False)
    options = {k: v for k, v in bound.kwargs.items() if k not in NOT_IN_A_SPEC}
    program = words[words.index("--") + 1 :] if "--" in words else []
    if words[1] in ("run", "tune"):
        make_spec(benchmark_of(words), options)
    elif words[1] == "watch":
        make_spec("watch", options | {"command": bound.args})
    elif words[1] == "bisect":
        side_spec(bound.args[2 : len(bound.args) - len(program)], program, "", "")
    elif words[1] == "compare" and "a" in options:
        for side in "ab":
            side_spec(bound.args[: len(bound.args) - len(program)], program, options[side], side)


def benchmark_of(words):
    return next((word for word in own_words(words)[2:3] if word in LISTED_BENCHMARKS), "train")


@each_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # tf_cnn's setup() writes to it
    for words in page.commands():
        (check_flags if re.search(SYNOPSIS, " ".join(words)) else parse)(own_words(words))
    for words in page.mentions():
        check_flags(words)


def test_a_wrong_command_would_be_found(tmp_path):
    (tmp_path / "page.md").write_text(
        "Use `trainmark run --modle x`:\n\n    trainmark run \\\n        --steps 0  # none\n"
    )
    page = Page(tmp_path / "page.md")
    assert page.commands() == [["trainmark", "run", "--steps", "0"]]
    with pytest.raises(trainmark.UsageError, match="--steps"):
        parse(*page.commands())
    with pytest.raises(AssertionError, match="--modle"):
        check_flags(*page.mentions())


@each_page
def test_blocks_parse(page, tmp_path):
    for block in page.blocks("python"):
        ast.parse(block)
    save_baseline(tmp_path / "baseline.json", [rate_of_100()], None, False)
    for block in page.blocks("yaml"):
        (file := tmp_path / "block.yaml").write_text(block)
        keys = yaml.safe_load(block).keys()
        assert keys & {"runs", "gates", "jobs"}
        if "runs" in keys:
            assert read_suite(str(file), SuiteOverrides()).entries
        if "gates" in keys:
            assert load_gates(file)


@each_page
def test_links_lead_somewhere(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        return not target.exists() or (anchor and anchor not in Page(target).anchors())

    assert not list(filter(is_broken, page.links()))


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(PAGES[0].links())


def with_tiny_model(text):
    return re.sub(r"\b(resnet\d+|vit_[sb]16|trivial)\b", "lenet", text).replace(
        "smollm2_135m", "llama_tiny"
    )


def shortened(words):
    """The same flags, with little work, and with hosts that are servers on loopback."""
    words = [with_tiny_model(word).removeprefix("./") for word in words]
    if words[0] == "tf_cnn_benchmarks":
        return [*words, "--framework=torch", "--num_batches=2", "--num_warmup_batches=1"]
    cut = words.index("--") if "--" in words else len(words)
    words, program = words[:cut], words[cut:]
    command, benchmark, hosts = own_words(words)[1], benchmark_of(words), iter(range(3))
    smaller = SMALLER | {"--size": SIZES.get(benchmark, "1M")}
    for index, flag in enumerate(words[:-1]):
        value = f"host{next(hosts)}" if flag == "--host" else smaller.get(flag)
        words[index + 1] = value or words[index + 1]
    for flag in ("--repeats", "--max-time", "--budget"):
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    extra = []
    if command in ("run", "tune", "verify") or ("--a" in words and not program):
        extra += SHORTER.get(benchmark, [])
        extra += ["--model", "lenet"] if benchmark in ("train", "allreduce") else []
    if {"--epochs", "--eval"} & {*words}:
        extra = [word for word in extra if word not in SHORT[2:]]
    if benchmark == "allreduce" and "--size" in words:
        extra = extra[:-2]
    if command == "tune":  # with every setting fixed, there is only the start to try
        extra += ["--precision", "fp32", "--threads", "1", "--layout", "channels_last"]
        extra += ["--repeats", "1", "--budget", "120"]
        words += ["--no-compile"]
    if command == "compare":  # whatever ran last may be other work
        words = [STORED["5d6e7f8"] if word == "latest" else word for word in words]
    if "--a" in words:
        extra += ["--budget", "0.1s"]
    for flag, value in zip(extra[::2], extra[1::2], strict=True):
        words += [] if flag in words else [flag, value]
    if command == "suite" and "--dry-run" not in words:  # no flag makes a suite's models small
        words += ["--dry-run"]
    return words + program


def can_run(words):
    line = " ".join(words)
    is_installed = words[0] in (*PROGRAMS, "torchrun") or shutil.which(words[0])
    return is_installed and not any(re.search(x, line) for x in [*CANNOT_RUN.values(), SYNOPSIS])


def executable(words):
    if words[0] == "tf_cnn_benchmarks":
        return [sys.executable, "-m", "trainmark.tf_cnn", *words[1:]]
    if words[0] == "torchrun":
        meeting = ["--standalone", "--local-addr", "127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", *meeting, *words[1:]]
    if words[0] == "mpirun":
        words = [words[0], "--allow-run-as-root", "--oversubscribe", *words[1:]]
    start = words.index("trainmark")
    return [*words[:start], *COMMAND, *words[start + 1 :]]


@pytest.fixture
def prepared(tmp_path_factory, image_folder, mnist):
    """A folder with the files and the stored runs that the pages name."""
    folder = tmp_path_factory.mktemp("reader")
    store = Store(folder / "trainmark-results")
    run = run_ok(model="lenet", batch_size=4, steps=2, results=store.path)
    for commit, name in STORED.items():
        copy = dataclasses.replace(run, id=name, invocation=None, labels={"commit": commit})
        with store.staging() as staging:
            store.add(copy, staging)
    shutil.rmtree(store.path / ".commands")  # which knows nothing of those copies
    perfkit = cli("results", "export", "latest", "--format", "perfkit", "--results", store.path)
    files = dict.fromkeys(("train.py", "old.py", "new.py"), SCRIPT) | {
        "my_net.py": MODEL,
        "book.txt": "Call me Ishmael. " * 200,
        "train.log": "speed: 100 img/s\n" * 3,
        "run1.log": LOG.format(20, 90) + LOG.format(40, 100),
        "perfkitbenchmarker_results.json": perfkit.stdout,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "run2.log.gz").write_bytes(gzip.compress(files["run1.log"].encode() + b"\n"))
    for name, data in (("photos", image_folder), ("imagenet", image_folder), ("mnist", mnist)):
        (folder / name).symlink_to(data)
    with sshd.serving(tmp_path_factory.mktemp("hosts"), count=3):
        yield folder


def write_the_page_s_files(page, folder):
    for block in page.blocks("python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
    for block in page.blocks("yaml"):
        content = yaml.safe_load(block)
        name = content.get("name") or next(iter(content))
        (folder / f"{name}.yaml").write_text(with_tiny_model(block))


def python_command(block, file):
    short = re.sub(r'(trainmark\.run\("train", )', r"\1steps=2, ", with_tiny_model(block))
    file.write_text(PRELUDE + short)
    if "def test_" in block:
        return [sys.executable, "-m", "pytest", "-q", "-p", "trainmark.pytest_plugin", file]
    return [sys.executable, file, "--num_batches=2", "--num_warmup_batches=1"]


def flags_of(words):
    return {word for word in words if re.fullmatch(r"--[\w-]*", word)}


def covers(earlier, words):
    """Whether a run with all these words, and perhaps more, has been made. Runs are the cost."""
    same = earlier[:2] == words[:2] and benchmark_of(earlier) == benchmark_of(words)
    if "--a" in words:  # each side is a run, so only the flags around them are new
        return same and flags_of(words) == flags_of(earlier)
    adds_nothing = {*words} - {"--json"} <= {*earlier}
    return same and adds_nothing and (words[1] == "run" or len(words) == len(earlier))


def failures_of(page, folder, seen):
    environment = os.environ | {
        "TRAINMARK_RESULTS": str(folder / "trainmark-results"),
        "TRAINMARK_FRAMEWORK": "torch",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def failure(command, statuses=(0,)):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode not in statuses:
            yield f"{page.name}: {command} gave {done.returncode}\n{done.stdout}{done.stderr}"

    for words in map(shortened, filter(can_run, page.commands())):
        if words[1:3] == ["data", "make"]:
            (folder / words[3]).unlink(missing_ok=True)
        if not any(covers(earlier, words) for earlier in seen):
            seen.append(words)
            # So little work may give any verdict, but never an error.
            judges = words[1] == "compare" or "--gates" in words
            yield from failure(executable(words), (0, 1, 4) if judges else (0,))
    for number, block in enumerate(page.blocks("python")):
        yield from failure(python_command(block, folder / f"test_block_{number}.py"))


@pytest.mark.slow
def test_what_can_run_here_does(prepared, tmp_path):
    seen = [shortened(["trainmark", "run"])]  # which made the prepared store's latest run
    failures = []
    for page in PAGES:
        folder = Path(shutil.copytree(prepared, tmp_path / page.name, symlinks=True))
        write_the_page_s_files(page, folder)
        failures += failures_of(page, folder, seen)
    assert not failures, "\n".join(failures)
    assert len(seen) > 30
