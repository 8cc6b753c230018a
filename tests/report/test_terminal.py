"""The summary, the table of a sweep and the list of runs, at a terminal's widths."""

import dataclasses
import io
import json
from pathlib import Path

import pytest
from rich.console import Console

from trainmark.core.result import Diagnosis, Doubt, Metric, Result
from trainmark.report import tables
from trainmark.report.figures import margin_text
from trainmark.report.summary import print_summary
from trainmark.report.tables import print_sweep
from trainmark.spec import make_spec
from trainmark.store.decoding import brief_result


def result_of(rate=None, **options):
    spec = make_spec("train", {"model": "lenet", "batch_size": 8} | options).to_record()
    facts = {"started": "2026-01-01T00:00:00Z", "benchmark": "train", "status": "ok"}
    metrics = {"throughput": rate or Metric(100.0, "images/s")}
    return Result(
        id="20260101-000000-000abcdef", spec=spec, requested=spec, metrics=metrics, **facts
    )


def printed(show, what, width=200):
    out = Console(file=io.StringIO(), width=width, markup=False)
    show(out, what, Path("store"))
    return out.file.getvalue().splitlines()


@pytest.mark.parametrize("width", [80, 120])
def test_long_notes_and_advice_hang_and_keep_their_words(width):
    text = "Try --loader-threads on /data/some-photos. " * 6
    result = dataclasses.replace(result_of(), notes=["n " + text], diagnosis={"advice": text})
    lines = printed(print_summary, result, width)
    assert max(map(len, lines)) <= width
    assert " ".join(lines).split().count("--loader-threads") == 12
    for lead in ("  - ", "  Advice      "):
        first = next(index for index, line in enumerate(lines) if line.startswith(lead))
        assert len(lines[first + 1]) - len(lines[first + 1].lstrip()) == len(lead)


def test_a_table_of_hosts_has_their_costs_doubts_and_differing_work():
    small, large, down = (
        result_of(host=[host], each=True, batch_size=batch)
        for host, batch in (("a", 8), ("b", 16), ("c", 8))
    )
    large.metrics["cost_per_million_samples"] = Metric(2.5, "a million images")
    doubt = Doubt(kind="too_short", text="Too few steps.")
    large = dataclasses.replace(large, diagnosis=Diagnosis(doubts=[doubt]))
    down = dataclasses.replace(down, status="failed", metrics={})
    lines = printed(print_sweep, [small, large, down])
    rows = {line.split()[0]: " ".join(line.split()) for line in lines if line}
    assert rows["Host"] == "Host Status Throughput Cost per million Doubts Work"
    assert rows["b"].startswith("b ok 100 images/s 2.50 too short lenet training")
    assert (rows["a"][-7:], rows["b"][-8:], rows["c"]) == ("batch 8", "batch 16", "c failed")
    assert lines == [line.rstrip() for line in lines]
    assert printed(print_sweep, [small, down])[0].endswith("batch 8")


def test_a_narrow_list_says_once_what_all_runs_share(monkeypatch):
    runs = [result_of(framework=name) for name in ("torch", "jax")]
    assert "Batch" in tables.format_run_list(runs)
    monkeypatch.setattr(tables, "console", lambda: Console(width=80))
    lines = tables.format_run_list(runs).splitlines()
    assert lines[0].split() == ["Run", "Status", "Model", "Framework", "Throughput"]
    assert lines[-1].endswith("batch 8")


def test_a_very_wide_interval_is_given_by_its_bounds():
    assert (
        margin_text(result_of(Metric(10.0, "images/s", low=1.0, high=100.0)))
        == " (between 1.00 and 100)"
    )


LLAMA = {"model": "llama3_8b", "dataset": "text", "sequence_length": 8192, "batch_size": 4}


@pytest.mark.parametrize(
    ("devices", "ranks", "batch"),
    [(8, 1, "× 8 devices"), (8, 4, "× 2 groups of 4 devices"), (4, 4, "shared by 4 devices")],
)
def test_devices_that_split_layers_share_their_batch(devices, ranks, batch):
    result = result_of(**LLAMA, devices=devices, tensor_parallel=ranks)
    assert printed(print_summary, result)[0].endswith(f"batch 4 {batch}")


def test_a_language_models_summary_and_row_say_what_ran():
    options = {"model": "hf:org/name", "layers": 2, "lora": 16, "precision": "fp8", "devices": 2}
    options |= {"optimizer": "adamw", "tensor_parallel": 2, "activation_checkpointing": "full"}
    result = result_of(Metric(200.0, "tokens/s"), **LLAMA | options)
    result = dataclasses.replace(result, model={"architecture": "LlamaForCausalLM"})
    result.metrics.update(
        throughput_per_device=Metric(100.0, "tokens/s", "higher", 98.0, 102.0, "within_run"),
        parameters=Metric(200_000, ""),
        trainable_parameters=Metric(1000, ""),
        mfu_datasheet=Metric(0.456, "fraction"),
    )
    title, place, *rest = printed(print_summary, result, 300)
    assert title == (
        "hf:org/name (LlamaForCausalLM, cut to 2 layers, LoRA rank 16 with 1,000 parameters) "
        "training on synthetic text, fp8 with mixed bf16, AdamW, sequence length 8,192, "
        "batch 4 shared by 2 devices"
    )
    assert place.endswith("tensor parallel 2, full recomputation")
    assert {
        "  Parameters  200,000, of which 1,000 (0.50%) train",
        "  Per device  100 tokens/s (98.0 to 102 tokens/s) at sequence length 8,192",
        "  MFU         45.6% of the datasheet's peak",
    } <= set(rest)
    listed = tables.format_run_list([brief_result(json.dumps(result.to_dict()).encode())])
    assert "(cut to 2 layers, LoRA rank 16, length 8,192, tensor parallel 2, full recomp" in listed
