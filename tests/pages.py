"""The commands, code blocks and links of README.md and docs/."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAMS = ("trainmark", "tf_cnn_benchmarks")

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
_INDENTED = re.compile(r"(?<=\n\n)(?:    .*\n)+")
_COMMAND = re.compile(rf"(?:(?:torchrun|mpirun|srun) .* )?(?:{'|'.join(PROGRAMS)})(?: |$)")


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def name(self):
        return self.path.relative_to(ROOT).as_posix().removeprefix("docs/")

    @property
    def text(self):
        return self.path.read_text("utf-8")

    @property
    def prose(self):
        return _FENCE.sub("", self.text)

    def blocks(self, language):
        return [body for kind, body in _FENCE.findall(self.text) if kind == language]

    def commands(self):
        """The words of each that is set apart to be typed, or is a step of a CI job."""
        typed = "".join(map(textwrap.dedent, _INDENTED.findall(self.prose)))
        typed += "".join(self.blocks("sh") + self.blocks("bash"))
        lines = typed.replace("\\\n", " ").splitlines()
        lines += re.findall(r"\brun: (.*)", "".join(self.blocks("yaml")))
        return [shlex.split(line, comments=True) for line in lines if _COMMAND.match(line)]

    def mentions(self):
        """The words of each that is named within a sentence or a table, perhaps only in part."""
        spans = re.findall(r"`([^`]+)`", self.prose)
        return [span.split() for span in spans if span.startswith("trainmark ")]

    def links(self):
        return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", self.prose))

    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
