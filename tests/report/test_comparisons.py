"""A comparison in words."""

import dataclasses
import io

import pytest
from rich.console import Console

from trainmark.compare.comparison import Question, compare_stored
from trainmark.report.comparisons import print_comparison


@pytest.mark.parametrize(
    ("rates", "sentence"),
    [
        ((99.9, 100.0, 100.1), "or more would be detected 80% of the time."),
        ((50.0, 100.0, 200.0), "Too noisy to detect a slowdown under"),
    ],
)
def test_a_comparison_says_what_it_could_detect(add_run, rates, sentence):
    repeats = [{"throughput": rate} for rate in rates]
    a, b = (dataclasses.replace(add_run(), repeats=repeats) for _ in "ab")
    out = Console(file=io.StringIO(), width=300)
    print_comparison(out, compare_stored([a], [b], Question("throughput", 0.03, ())))
    text = out.file.getvalue()
    assert "1.000 times A's speed (interval between processes: " in text
    assert sentence in text
