"""What the words around a captured number say: its unit, and which kind of line it is on."""

import functools
import re
from dataclasses import dataclass

from trainmark.interop.logs.run import Match

IS_A_TIME = "which is a time. It must capture a rate, such as samples/s"

_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_PER = r" ?(?:/|\bper\b) ?"
_DEVICE = r"(?:device|gpu|tpu|chip|core|rank|process|replica|worker|node|host)\b"
_UNIT = (
    rf"(?:(?P<work>[a-z]*){_PER}(?P<period>s|secs?|seconds?|ms|min|minute|h|hr|hour|day)"
    r"|(?P<short>tps|[kmgtp]?flops?))\b"
)
_UNIT_AFTER = re.compile(
    rf"[0.,kmg]*?[ (]*{_UNIT}(?!(?:{_PER}[a-z]+)? ?[:=])(?:[ (]*{_PER}{_DEVICE})?"
)
_UNIT_BEFORE = re.compile(
    rf"\b{_UNIT}|\b(?:speed|throughput|rate|[fis]ps)\b|(?P<time>time\b|latency|duration|elapsed"
    rf"|\b(?:[mnuµ]?s|secs?|seconds?)(?:{_PER}[a-z]+)?\W*$)"
)
_WORK = {
    "steps": r"it|(?:iter|iteration|step|update)s?|batch(?:es)?",
    "tokens": r"k?tok(?:en)?s?|tps",
    None: r"[kmgtp]?(?:flops?|i?b|bytes)|epochs?",
}
_EVALUATION = re.compile(
    r"\b(?:val|valid|validat(?:ion|ing)|eval|evaluat(?:ion|ing)|test|testing)\b(?!\.py|.*train)"
)


@dataclass(frozen=True)
class LineKind:
    unit: str
    problem: str | None  # why the number is no throughput
    per_device: bool
    is_total: bool
    is_evaluation: bool


def line_kind(found: Match, group: str | int) -> LineKind:
    # Without their digits, a log's lines are alike, so nearly all come from the cache.
    return _line_kind(found.string.translate(_DIGITS_TO_ZERO), found.span(group), found.end())


@functools.lru_cache(maxsize=1024)
def _line_kind(line: str, span: tuple[int, int], match_end: int) -> LineKind:
    head, tail = _words(line[: span[0]]), _words(line[span[1] :])
    # The words since the last number. In `Time 3.3 (3.1)`, both numbers have the same label.
    label = re.split(r"[0,;|]", re.sub(r"(?:\s[0.]+\s*\(\s*)?[0.,]*$", "", head[-200:]))[-1]
    unit = next(reversed(list(_UNIT_BEFORE.finditer(label))), None)
    # In `5 it/s 80 img/s`, only the pattern shows on which side a number's unit is.
    after = _UNIT_AFTER.match(tail)
    if after and (not (unit and unit.lastgroup) or match_end > span[1] + 1):
        label, unit = label + after[0], after
    parts = unit.groupdict() if unit else {}
    work = parts.get("work") or parts.get("short") or ""
    name = next((name for name, words in _WORK.items() if re.fullmatch(words, work)), "samples")
    problem = IS_A_TIME if parts.get("time") else None
    if not name or not (parts.get("period") or "s").startswith("s"):
        problem = "which is not in samples, tokens or steps per second"
    # A training line may quote a validation loss after its own, or end with a tag, as `(val)`.
    tags = re.findall(r"[(\[=][a-z]+(?:[)\]]|$)", tail)
    phase = " ".join([head.partition("loss")[0], label, *tags])
    return LineKind(
        unit=name or "samples",
        problem=problem,
        per_device=bool(re.search(_PER + _DEVICE, label.replace("-", " "))),
        is_total=bool(re.search(r"\b(?:total|overall|average|avg|mean|final)\b", label)),
        is_evaluation=bool(_EVALUATION.search(phase)),
    )


def _words(text: str) -> str:
    """`samples per sec` for SamplesPerSec or samples_per_sec."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z]|GPU)", " ", text).lower()
