"""What to type instead, for command lines that follow other tools' habits. None is an alias."""

import difflib
import itertools
import re
from collections.abc import Collection, Sequence

from cyclopts import CycloptsError
from cyclopts.exceptions import UnknownCommandError, UnknownOptionError, UnusedCliTokensError

from trainmark.cli.common import MISSING_SEPARATOR
from trainmark.core.errors import UsageError, unknown_name
from trainmark.spec import LISTED_BENCHMARKS

# What to use, and what other tools call it.
_FLAGS = {
    "--accumulate": "grad-accum grad-accum-steps grad-accumulation gradient-accumulation "
    "gradient-accumulation-steps accumulate-grad-batches accum accum-steps accumulation-steps",
    "--learning-rate": "lr base-lr",
    "--batch-size": "b bs batch micro-batch-size per-device-batch-size per-device-train-batch-size",
    "--precision": "dtype mixed-precision amp-dtype",
    "--precision bf16 or --precision fp16": "amp autocast use-amp",
    "--precision fp16": "fp16 half use-fp16",
    "--precision bf16": "bf16",
    "--precision tf32": "tf32",
    "--precision fp32": "fp32",
    "--precision fp8": "fp8 float8",
    "--tensor-parallel": "tp tp-size tp-degree tensor-parallel-size tensor-parallel-degree "
    "tensor-model-parallel-size",
    "--activation-checkpointing full, or selective": "gradient-checkpointing grad-checkpointing "
    "grad-ckpt checkpoint-activations recompute recompute-activations remat ac",
    "--lora RANK": "lora-rank lora-r use-lora peft use-peft",
    "--layers": "num-layers n-layers n-layer num-hidden-layers depth",
    "--strategy hybrid_sharded": "hsdp",
    "--loader-threads": "j num-workers workers dataloader-num-workers",
    "--devices": "nproc-per-node nproc np num-gpus n-gpus ngpus num-devices num-processes",
    "--devices N, which runs DDP": "ddp distributed multi-gpu",
    "--strategy sharded, with --devices N": "fsdp zero",
    "--hosts-count": "nnodes nodes num-nodes num-machines",
    "--host-rank": "node-rank machine-rank",
    "--rendezvous HOST:PORT": "master-addr master-port rdzv-endpoint",
    "--sequence-length": "seq-len seq-length seqlen max-length max-seq-len max-seq-length "
    "block-size context-length",
    "--model": "m arch net network model-name model-name-or-path",
    "--data": "data-dir data-path dataset-dir",
    "--steps": "max-steps num-steps num-batches iters iterations num-iters max-iters",
    "--warmup for untimed steps, or --lr-warmup for the learning rate": "warmup-steps",
    "--image-size": "img-size resolution input-size",
    "--classes": "num-classes",
    "--optimizer": "opt optim",
    "--weight-decay": "wd",
    "--clip-norm": "grad-clip max-grad-norm clip-grad",
    "--layout channels_last": "channels-last",
    "--compile": "torch-compile torchcompile xla jit",
    "--forward-only": "inference",
    "--device gpu": "cuda gpu",
    "--device cpu": "cpu no-cuda",
}

# By flag, the same for its values.
_VALUES = {
    "--device": {"--device gpu": "cuda rocm hip nvidia"},
    "--strategy": {
        "--strategy sharded, which is FSDP": "fsdp fsdp2 zero zero3 deepspeed",
        "--strategy allreduce, which is DDP and the default": "ddp dp mirrored horovod",
        "--strategy parameter_server": "ps",
        "--strategy hybrid_sharded, which is HSDP": "hsdp hybrid hybrid-shard",
    },
    "--activation-checkpointing": {"--activation-checkpointing full, or selective": "true on 1"},
    "--framework": {
        "--framework torch": "pytorch pt",
        "--framework tensorflow": "tf tf2 keras",
        "--framework jax": "flax",
    },
    "--precision": {
        "--precision fp16": "float16 half 16 16-mixed",
        "--precision bf16": "bfloat16 bf16-mixed",
        "--precision fp32": "float32 float single 32 32-true",
        "--precision bf16 or --precision fp16": "amp mixed",
        "--precision fp8": "float8 e4m3",
    },
    "--gpus": {"--devices all": "all -1"},
}

_COMMANDS = {
    "run": "train bench benchmark",
    "results list": "list ls runs",
    "results show": "show",
    "results export": "export",
    "--help": "help",
    "--version": "version",
}

_BUILD_MODELS = ("run", "tune", "verify", "plan")
_HUB_NAME = re.compile(r"[\w.~/-]*/[\w./-]+(?<!\.py)")  # or a folder

_PROGRAM = re.compile(
    r"(.*/)?(python[0-9.]*|torchrun|accelerate|deepspeed|mpirun|horovodrun|srun|bash|sh|uv)"
    r"|.*\.(py|sh)|\./[^:]*"
)


def explain_error(error: CycloptsError | UsageError, arguments: Sequence[str]) -> str | None:
    """A better message for a command line that was refused, if it is a known slip."""
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    if isinstance(error, UsageError):
        return _explain_value(error, own)
    if isinstance(error, UnknownCommandError):
        return _explain_command(own[0]) if own and not error.command_chain else None
    if own[:1] == ["watch"] and "--" not in arguments and any(map(_PROGRAM.fullmatch, own)):
        return MISSING_SEPARATOR  # the flag that was refused is probably the program's
    if isinstance(error, UnknownOptionError):
        known = {name for argument in error.argument_collection for name in argument.names}
        return _explain_flag(error.token.keyword or error.token.value, known)
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        return _explain_argument(error.unused_tokens[0], own)
    return None


def _look_up(table: dict[str, str], name: str) -> str | None:
    name = name.lower().replace("_", "-")
    return next((ours for ours, theirs in table.items() if name in theirs.split()), None)


def _explain_flag(flag: str, known: Collection[str]) -> str | None:
    flag = flag.partition("=")[0]
    ours = _look_up(_FLAGS, flag.lstrip("-"))
    return f"Unknown option {flag}. Use {ours}." if ours and ours.split()[0] in known else None


def _explain_value(error: UsageError, own: list[str]) -> str | None:
    if own[:1] == ["compare"]:  # --a and --b each hold several options
        if not {"--a", "--b"} & {word.partition("=")[0] for word in own}:
            return None
        own = [re.sub("^--[ab]=", "", part) for word in own for part in word.split()]
    words = [part for word in own for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    given = dict(itertools.pairwise(words))
    for flag, table in _VALUES.items():
        if ours := _look_up(table, given.get(flag, "")):
            return f"Unknown {flag} {given[flag]!r}. Use {ours}."
    if re.fullmatch("tp|tensor.parallel", name := given.get("--strategy", ""), re.IGNORECASE):
        return f"Unknown --strategy {name!r}. Use --tensor-parallel N, with --devices."
    if _HUB_NAME.fullmatch(name := given.get("--model", "")) and own[0] in _BUILD_MODELS:
        return f"Unknown model {name!r}. For a Hugging Face model, use --model hf:{name}."
    if found := re.fullmatch(r"(?:cuda:|gpu:)?([0-9]+)", given.get("--device", ""), re.IGNORECASE):
        return f"Unknown --device {found[0]!r}. Use --device gpu, or --gpus {found[1]} to pick one."
    if found := re.fullmatch(r"0|[0-9]+(,[0-9]+)+", given.get("--devices", "")):
        return f"--devices takes a count. To choose GPUs by index, use --gpus {found[0]}."
    if re.fullmatch(r"[1-9][0-9]*", index := given.get("--gpus", "")):
        # It is valid, so the run may have been refused for another reason.
        gpus = "one GPU" if index == "1" else f"{index} GPUs"
        meaning = f"--gpus {index} means the GPU with index {index}"
        return f"{meaning}; for {gpus}, use --devices {index}. {error}"
    return None


def _explain_command(word: str) -> str | None:
    if ours := _look_up(_COMMANDS, word):
        command = ours
    elif word in LISTED_BENCHMARKS:
        command = f"run {word}"
    elif word.startswith("--") and word != "--":
        return "Start with a command, as in `trainmark run --model resnet50`."
    elif _PROGRAM.fullmatch(word):
        command = _watch_command(word)
    elif _is_model(word):
        command = f"run --model {word}"
    else:
        return None
    return f"Unknown command {word!r}. Did you mean `trainmark {command}`?"


def _explain_argument(word: str, own: list[str]) -> str:
    problem, command = f"Unexpected argument {word!r}.", own[0]
    if command in _BUILD_MODELS and _is_model(word):
        return f"{problem} To choose a model, use --model {word}."
    if command == "run" and _PROGRAM.fullmatch(word):
        return f"{problem} To measure your own script, use `trainmark {_watch_command(word)}`."
    if command == "run" and word in LISTED_BENCHMARKS:
        return f"{problem} The benchmark comes first: `trainmark run {word} [OPTIONS]`."
    if own[:2] == ["run", word]:
        unknown = unknown_name("benchmark", word, LISTED_BENCHMARKS)
        return f"{unknown} To choose a model, use --model NAME."
    return f"{problem} See `trainmark {command} --help`."


def _watch_command(program: str) -> str:
    """Without the program's arguments, which may hold secrets."""
    return f"watch -- python {program}" if program.endswith(".py") else f"watch -- {program} ..."


def _is_model(word: str) -> bool:
    from trainmark.models.registry import MODELS  # it loads NumPy

    names = [model.name for model in MODELS]
    is_users_own = re.fullmatch(r"(hf|torchvision|timm|.+\.py):.+", word)
    return bool(is_users_own or difflib.get_close_matches(word.lower(), names, cutoff=0.8))
