"""Stored runs, a line each."""

from collections.abc import Sequence

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.rates import rate_text
from trainmark.report.text import table
from trainmark.report.titles import subject


def print_list(out: Console, results: Sequence[Result]) -> None:
    headers = ["Run", "Status", "Model", "Framework", "Device", "Precision", "Batch", "Throughput"]
    rows: list[list[object]] = [
        [
            result.id,
            result.status,
            subject(result),
            *(result.spec.get(key) for key in ("framework", "device", "precision", "batch_size")),
            rate_text(result) if result.status == "ok" and result.value("throughput") else None,
            " ".join(f"{key}={value}" for key, value in result.labels.items()),
        ]
        for result in results
    ]
    out.print(table([*headers, "Labels"], rows, right=("Batch", "Throughput")))
