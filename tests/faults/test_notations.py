"""Whatever is typed gives a ValueError, or a value that can be used."""

import contextlib
import math
import random

import pytest
from faults.mutation import mutated

from trainmark.spec.notation import (
    ALGORITHMS,
    MAX_POINTS,
    parse_ranges,
    parse_sizes,
    parse_spans,
    span_steps,
    whole_steps,
)


def accepted(parse, text, count=1500):
    rng, found = random.Random(0), []
    for _ in range(count):
        with contextlib.suppress(ValueError):
            found.append(parse(mutated(text, rng).decode(errors="replace")))
    assert len(found) > 50
    return found


def test_all_reduce_specs():
    for ranges in accepted(parse_ranges, b"pscpu#2:2k:xring:4M:collective"):
        limits = [each.limit for each in ranges]
        assert (limits, limits[0] > 0, limits[-1]) == (sorted(set(limits)), True, math.inf)
        assert all(each.algorithm in ALGORITHMS and each.shards > 0 for each in ranges)


def test_sizes():
    for sizes in accepted(parse_sizes, b"8,1k:64M,2M:9M:1M"):
        assert min(sizes) > 0
        assert len(sizes) <= MAX_POINTS


def test_spans():
    for spans in accepted(parse_spans, b"500,2.5epochs,30 steps"):
        assert parse_spans(",".join(map(str, spans))) == spans
        for steps in (span_steps(span, 1e6) for span in spans):
            assert steps <= whole_steps(steps) + 1e-6 < math.inf


@pytest.mark.parametrize("text", ["9" * 400, "9" * 400 + "epochs"], ids=["steps", "epochs"])
def test_a_span_that_no_float_holds_is_refused(text):
    with pytest.raises(ValueError, match="expected steps"):
        parse_spans(text)
