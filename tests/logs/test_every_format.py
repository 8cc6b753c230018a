"""What must hold for every registered format."""

import math
import random
import re
import warnings
from itertools import pairwise

import pytest
from faults.mutation import mutated

from trainmark.interop.logs import BATCH_BYTES


def figures(results):
    return [(result.status, result.spec, result.metrics) for result in results]


def test_reading(example, read):
    (result,) = read(example.text)
    assert result.status == "ok"
    assert result.value("throughput") == pytest.approx(example.rate)
    assert result.metrics["throughput"].unit == example.unit
    assert result.spec.items() >= example.spec.items()


def test_dressing_and_chunking_change_nothing(example, read):
    rng, wanted = random.Random(0), figures(read(example.text))
    prefixes = ["", "[1,0]<stdout>:", "3: ", "2024-05-06T07:08:09.123Z ", "[rank0]: ", " 7%|█|\r"]
    for _ in range(25):
        prefix, ending = rng.choice(prefixes), rng.choice([b"\n", b"\r\n", b"\r", b" \n"])
        data = b""
        for line in example.text.splitlines():
            cut = rng.randint(0, len(line))
            stray = rng.choice([b"", b"\x1b[1;32m", b"\x1b[K", b"\xff", b"\x00"])
            data += (prefix + line[:cut]).encode() + stray + line[cut:].encode() + ending
        cuts = [0, *sorted(rng.sample(range(len(data)), 20)), len(data)]
        assert figures(read(*(data[a:b] for a, b in pairwise(cuts)))) == wanted, data


def test_any_line_may_straddle_two_batches(example, read):
    wanted = figures(read(example.text))
    for line in re.finditer("\n", example.text):
        filler = "\n" * (BATCH_BYTES - line.start())
        assert figures(read(filler, example.text)) == wanted


def test_an_endless_line_hides_nothing(example, read):
    assert figures(read("1" * 3 * BATCH_BYTES, " ", example.text)) == figures(read(example.text))


def test_utf_16(example, read):
    assert figures(read(example.text.encode("utf-16"))) == figures(read(example.text))


def test_what_is_printed_twice_counts_once(example, read):
    doubled = "".join(line * 2 for line in example.text.splitlines(keepends=True))
    assert figures(read(doubled)) == figures(read(example.text * 2)) == figures(read(example.text))


def test_a_missing_end_is_incomplete(example, read):
    text = example.text
    cut = text[: text.index(example.last_figure)] if example.last_figure else text
    assert [each.status for each in read(cut)] == ["incomplete" if example.last_figure else "ok"]


def test_damage_never_crashes_or_gives_a_rate_of_zero(example, read):
    rng = random.Random(1)
    for _ in range(60):
        words = re.split(r"(\d+\.?\d*)", example.text)
        for index in rng.sample(range(len(words)), 3):
            words[index] = rng.choice(["", "0", "nan", "inf", "-1", "1e999", "9" * 30, "\n", "1,5"])
        for result in read("".join(words)):
            assert result.value("throughput") is None or 0 < result.value("throughput") < 1e300


def test_formats_in_one_file_stay_apart(logs, read):
    del logs["dlbs"], logs["mlperf"]  # which wrap others
    apart = [result for text in logs.values() for result in read(text)]
    assert figures(read(*logs.values())) == figures(apart)


def test_mutations_give_no_figure_that_is_out_of_range(example, read):
    rng = random.Random(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        results = [r for _ in range(100) for r in read(mutated(example.text.encode(), rng))]
    values = [
        metric.value
        for result in results
        for name, metric in result.metrics.items()
        if result.status == "ok" and metric.better and metric.value is not None and name != "loss"
    ]
    assert values
    assert all(0 < value < math.inf for value in values)


def test_a_log_cut_within_its_total_is_never_ok_with_another_rate(example, read):
    first = example.text.index(example.last_figure) if example.last_figure else len(example.text)
    for end in range(first, len(example.text) + 1):
        for result in read(example.text[:end]):
            assert result.status != "ok" or result.value("throughput") == pytest.approx(
                example.rate
            )
