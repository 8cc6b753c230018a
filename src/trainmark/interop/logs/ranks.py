"""How many processes a job has, and which of them printed a line."""

import re
from collections.abc import Sequence
from itertools import takewhile

MAX_LABELS = 4096
# torchrun prints this when it starts several processes, unless OMP_NUM_THREADS is set.
TORCHRUN_BANNER = "Setting OMP_NUM_THREADS environment variable for each process"

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# Each other launcher's flags for the number of processes in the whole job.
_COUNT_FLAGS = {
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "aprun"), "-n|-np|--np"),
    "horovodrun": "-np|--num[-_]proc",
    "srun": "-n|--ntasks",
    "accelerate": "--num[-_]processes",
    **dict.fromkeys(("deepspeed", "jsrun"), "(?!)"),  # which a host file may overrule
}
_PROGRAM = r"(?:.*/)?python[\d.]*|.*\.(?:py|sh)|\./.*|-m"
_LABEL = (
    r"\[\d+,\d+\]<std"
    r"|(?<![\w/])(?<!per )(?:(?:local_|global_|node_)?rank|default|node|worker|pid)"
    r"[ =:#_\[-]{0,2}\d+(?!\.?\d)"
    r"|^(?!step|iter|epoch|batch)[a-z][\w.]*-[\w.-]*\d: "
    # These may be ranks, but also steps or a GPU's load.
    r"|(?:^ *(?=\d+: )|^\[(?=\d+\] )|(?<![\w/])(?<!per )(?:gpu|cuda|device|process)[ =:]{0,2})"
    r"(?P<number>\d+)(?![\d%]|\.\d)"
)


def launched_ranks(command: Sequence[str]) -> int | None:
    """0 without a launcher, and None if a launcher's arguments do not say."""
    words = re.split(r"[\s;&|()'\"]+", " ".join(command))  # it may be inside `sh -c`
    counts: list[int | None] = []
    for index, word in enumerate(words):
        name = word.rpartition("/")[2]
        if name not in _TORCHRUN and name not in _COUNT_FLAGS:
            continue
        rest = words[index + 1 :]
        own = " ".join(takewhile(lambda each: not re.fullmatch(_PROGRAM, each), rest))
        if name in _TORCHRUN:
            nodes, each = _count(own, "--nnodes", 1), _count(own, r"--nproc[-_a-z]*", 1)
            counts.append(nodes and each and nodes * each)
        else:
            counts.append(None if ":" in rest else _count(own, _COUNT_FLAGS[name], None))
    return None if None in counts else max(filter(None, counts), default=0)


def _count(arguments: str, flags: str, default: int | None) -> int | None:
    found = re.search(rf"(?<!\S)(?:{flags})(?:[ =]|(?=\d))(\S+)", arguments)
    if not found:
        return default
    return int(found[1]) if re.fullmatch(r"[1-9]\d{0,8}", found[1]) else None


def rank_label(line: str) -> str:
    """Empty if the line names no process, and a bare number if what it names may be none."""
    found = list(re.finditer(_LABEL, line.lower()))
    if all(each["number"] for each in found):
        return found[0]["number"] if found else ""
    return " ".join(each[0] for each in found if not (each["number"] and each.start()))


class RankEvidence:
    """What a whole log shows of the processes that printed one format's rates."""

    def __init__(self, launched: int | None = 0) -> None:
        self.launched = launched
        self.steps_repeat = False  # with other figures, so not just through two log handlers
        self._labels: set[str] = set()

    def record(self, line: str) -> str:
        label = rank_label(line)
        if label and len(self._labels) < MAX_LABELS:
            self._labels.add(label)
        return label if label in self._labels else ""

    @property
    def labelled(self) -> int:
        numbers = {label for label in self._labels if label.isdigit()}
        return len(self._labels if {"0", "1"} <= numbers else self._labels - numbers)

    def several_printed(self) -> str | None:
        """The evidence, as a sentence."""
        if self.labelled > 1:
            return f"{self.labelled:,} ranks printed rates."
        if self.steps_repeat:
            return "The same steps are printed again, as by several ranks."
        return None

    def several_launched(self) -> str | None:
        if self.launched is None:
            return "A launcher may have started several ranks."
        return f"The job has {self.launched:,} ranks." if self.launched > 1 else None
