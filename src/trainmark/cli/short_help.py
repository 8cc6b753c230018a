"""`--help` lists the options that most runs need, and `--help-all` every one."""

from collections.abc import Sequence
from typing import Any

from cyclopts.help import DefaultFormatter

_ALWAYS = "repeats label json results"
_PLACE = "device host image"
_TRAINING = f"model batch-size precision compile forward-only data framework devices {_PLACE}"
_HARDWARE = f"size threads devices gpus each-device each {_PLACE}"

# By command, or by benchmark of `trainmark run`.
COMMON_OPTIONS = {
    "train": f"{_TRAINING} sequence-length strategy optimizer steps explain commit gates",
    "input": "data model loader batch-size image-size cache cold loader-threads prefetch steps "
    f"framework gates {_PLACE}",
    "allreduce": f"model size transfer devices gpus steps gates {_PLACE}",
    "bandwidth": f"memory iterations gates {_HARDWARE}",
    "matmul": f"precision gates {_HARDWARE}",
    "stencil2d": f"precision sweeps iterations gates {_HARDWARE}",
    "hpcg": f"runtime gates {_HARDWARE}",
    "plan": "model gpu-model gpu-memory batch-size sequence-length precision optimizer layers lora "
    "activation-checkpointing devices hosts-count strategy tensor-parallel accumulate",
    "tune": f"budget layout threads loader-threads sequence-length {_TRAINING}",
    "watch": "pattern timeout no-monitors host each image env commit gates",
}


class ShortHelp(DefaultFormatter):
    """A Cyclopts help formatter. Hiding the other flags would hide them from completion too."""

    def __init__(self, command: str, topic: str) -> None:
        super().__init__()
        self._command = command
        self._shown = {f"--{name}" for name in f"{COMMON_OPTIONS[topic]} {_ALWAYS}".split()}
        self._hidden_count = 0

    @classmethod
    def for_arguments(cls, arguments: Sequence[str]) -> "ShortHelp | None":
        """None where the help is to be shown whole."""
        if "--help-all" in arguments:
            return None
        match [word for word in arguments if word not in ("--help", "-h")]:
            case ["run", benchmark, *_] if benchmark in COMMON_OPTIONS.keys() - {
                "watch",
                "tune",
                "plan",
            }:
                return cls(f"run {benchmark}", benchmark)
            case ["run", *_]:
                return cls("run", "train")
            case ["watch" | "tune" | "plan" as command, *_]:
                return cls(command, command)
        return None

    def __call__(self, console: Any, options: Any, panel: Any) -> None:
        kept = [entry for entry in panel.entries if self._is_shown(entry.names)]
        self._hidden_count += len(panel.entries) - len(kept)
        panel.entries[:] = kept
        if kept:
            super().__call__(console, options, panel)

    def _is_shown(self, names: Sequence[str]) -> bool:
        flags = {name for name in names if name.startswith("--")}
        return not flags or not flags.isdisjoint(self._shown)  # commands and arguments stay

    def footer(self) -> str:
        return f"For {self._hidden_count} more options, run `trainmark {self._command} --help-all`."
