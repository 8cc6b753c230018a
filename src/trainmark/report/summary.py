"""A Result in a few lines: its figures, its use of resources and its diagnosis."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from trainmark.core.result import Control, Operator, Result, Statistics
from trainmark.report.figures import (
    HARDWARE_METRICS,
    bounds_text,
    control_rate,
    coverage_text,
    doubts_of,
    figure_text,
    is_wide,
    main_figure,
    named_amount,
    own_figures,
    peak_text,
)
from trainmark.report.text import amount, duration, number, print_line, printable, size, table
from trainmark.report.titles import HARDWARE_BENCHMARKS, optimizer_name, where, work
from trainmark.results.monitors import MEASURE, channels_of

_NOTABLE_CORES = 0.05

_MOST_LISTED = 8  # shapes, classes or figures; `results show --json` has them all


class Line(NamedTuple):
    heading: str
    text: str
    style: str = ""


def diagnosis_lines(result: Result) -> Iterator[Line]:
    """Where the time went, what to doubt, and what to change."""
    found = result.diagnosis
    if found.time:
        yield Line("Time", _time_breakdown(found.time))
    if (cores := found.loader_cores or 0) >= _NOTABLE_CORES:
        shared = ", which can slow the compute" if result.spec.device == "cpu" else ""
        yield Line("Loader", f"its threads kept {cores:.2f} cores busy{shared}")
    yield from _under_heading("Controls", map(_control, found.controls))
    yield from _under_heading("Operators", map(_operator, found.operators))
    yield from _under_heading("Doubt", doubts_of(result), "yellow")
    if found.advice:
        yield Line("Advice", found.advice, "bold")
    elif found.time and result.status == "ok":
        yield Line("Advice", _next_step(result))


def _next_step(result: Result) -> str:
    found = result.diagnosis
    if None in found.time.values() and not (found.controls or result.spec.get("eval")):
        return "Add `--explain` to measure those parts separately."
    nothing = "Nothing else" if found.doubts else "Nothing"
    return f"{nothing} stands out. `trainmark tune` searches for faster settings."


def _under_heading(heading: str, texts: Iterable[str], style: str = "") -> Iterator[Line]:
    return (Line("" if index else heading, text, style) for index, text in enumerate(texts))


def _time_breakdown(time: dict[str, float | None]) -> str:
    """The largest first, without the parts that this run does not have."""
    titles = {name.replace("_", " "): share for name, share in time.items()}
    known = sorted(((share, name) for name, share in titles.items() if share), reverse=True)
    parts = [f"{name} {share:.1%}" for share, name in known]
    if unknown := " + ".join(name for name, share in titles.items() if share is None):
        rest = 1 - sum(share for share, _ in known)
        parts.insert(0, f"{unknown} {rest:.1%} (not measured separately)")
    return ", ".join(parts)


def _control(control: Control) -> str:
    rate = control_rate(control)
    return f"{control.name}: {rate}. {control.text}" if rate else f"{control.name}: {control.text}"


def _operator(operator: Operator) -> str:
    calls = f"{operator.calls:g}×"
    name = operator.name if len(operator.name) <= 80 else operator.name[:79] + "…"
    return f"{operator.share:>5.1%} {duration(operator.seconds):>8} {calls:>5}  {name}"


def usage_lines(result: Result) -> Iterator[tuple[str, str]]:
    value = result.value
    is_headline = main_figure(result) == "wall_time" and not result.repeats[1:]
    if result.benchmark in ("watch", "monitor") and value("wall_time") and not is_headline:
        yield "Duration", duration(value("wall_time")) + (" each" if result.repeats[1:] else "")
    if (seconds := value("cpu_time")) is not None:
        busy = _mean_texts(result, "cpu", "cores", "{:.2f} cores").values()
        yield "CPU", "; ".join([*busy, f"{duration(seconds)} in total"])
    if peak := value("peak_memory"):
        yield "Memory", f"{size(peak)} peak on the host"
    busy_by_device = _mean_texts(result, "gpu", "utilization", "{:.0%} busy")
    for device, memory in channels_of(result.monitors, "gpu", "memory").items():
        parts = [busy_by_device.get(device), f"{size(memory.peak)} peak memory", device]
        yield "GPU", "; ".join(filter(None, parts))
    if per_joule := value("samples_per_joule"):
        yield "Energy", f"{number(per_joule)} {result.metrics['samples_per_joule'].unit}"


def _mean_texts(result: Result, monitor: str, name: str, form: str) -> dict[str, str]:
    """By device: while measuring, if that phase is known."""
    found = {}
    for device, channel in channels_of(result.monitors, monitor, name).items():
        if (mean := channel.phases.get(MEASURE, Statistics()).mean) is not None:
            found[device] = form.format(mean) + " while measuring"
        elif channel.mean is not None:
            found[device] = form.format(channel.mean) + " on average"
    return found


def print_monitors(out: Console, result: Result) -> None:
    rows: list[list[object]] = []
    missing = []
    for monitor, summary in result.monitors.items():
        if summary.missing_because:
            missing.append(f"{monitor}: {summary.missing_because}")
        for name, channel in summary.channels.items():
            if channel.mean is None:
                missing.append(f"{monitor} {name}: {channel.missing_because}")
                continue
            rows.append([f"{monitor} {name}", "all", *_statistics_cells(channel, channel.unit)])
            for phase, own in channel.phases.items():
                rows.append(["", phase, *_statistics_cells(own, channel.unit)])
    if rows:
        out.print()
        headers = ["Monitor", "Phase", "Mean", "p95", "Peak", "Unit"]
        out.print(table(headers, rows, right=("Mean", "p95", "Peak")))
    for text in missing:
        print_line(out, text, "dim", "  Unknown: ")


def _statistics_cells(statistics: Statistics, unit: str) -> list[str]:
    scale = 2**20 if unit.startswith("bytes") else 1
    values = (each and each / scale for each in (statistics.mean, statistics.p95, statistics.peak))
    return [*map(number, values), unit.replace("bytes", "MiB")]


def hardware_lines(result: Result) -> Iterator[tuple[str, str]]:
    value, peak = result.value, peak_text(result) or "a peak that this run did not record"
    if share := value("mfu"):
        yield "MFU", f"{share:.1%} of {peak}"
    if share := value("mfu_datasheet"):
        yield "" if value("mfu") else "MFU", f"{share:.1%} of the datasheet's peak"
    if result.benchmark not in HARDWARE_BENCHMARKS:
        return
    for name, title in HARDWARE_METRICS.items():
        if value(name):
            yield title, "; ".join(_hardware_metric(result, name))
    if raw := value("raw_throughput"):
        preparation = duration((value("setup_time") or 0) + (value("optimization_time") or 0))
        penalties = f"{number(value('iterations'))} iterations a set and {preparation} of set-up"
        yield "Raw", f"{number(raw)} GFLOP/s, before the penalties for {penalties}"
    if traffic := value("bandwidth"):
        share = value("bandwidth_share")
        against = f"{share:.0%} of {peak}" if share else "`run bandwidth` gives its peak"
        yield "Traffic", f"{number(traffic)} GB/s; {against}"


def _hardware_metric(result: Result, name: str) -> Iterator[str]:
    value, precision = result.value, name.removeprefix("throughput")
    yield f"{number(value(name))} {result.metrics[name].unit}"
    if value(f"{name}_min"):
        low, high, mean, spread = (
            number(value(f"{name}_{each}")) for each in ("min", "max", "mean", "stddev")
        )
        yield f"{low} to {high}, mean {mean}, standard deviation {spread}"
    if alone := [rate for rank in result.ranks if (rate := value(f"{name}_rank_{rank.rank}"))]:
        yield f"each alone {', '.join(map(number, alone))}"
    if side := value(f"size{precision}"):
        yield f"{side:.0f}×{side:.0f}"
    if share := value(f"bandwidth_share{precision}"):
        yield f"{share:.0%} of the peak bandwidth"


def print_summary(out: Console, result: Result, folder: Path) -> None:
    print_line(out, work(result), "bold")
    if place := where(result):
        print_line(out, place)
    out.print()
    ok = result.status == "ok"
    if not ok:
        print_line(out, f"{result.status.upper().replace('_', ' ')}: {result.error}", "bold red")
        out.print()
    if main_figure(result):
        text = headline(result) + ("" if ok else "; not a valid result")
        print_line(out, text, "bold green" if ok else "dim", "  ")
        if coverage := coverage_text(result):
            print_line(out, coverage, "dim", "  ")
        out.print()
    for name, text in (*_workload(result), *_details(result)):
        print_line(out, text, lead=f"  {name:<12}")
    findings = result.diagnosis.findings
    for note in result.notes:
        if note not in findings:
            print_line(out, note, lead="  - ")
    if diagnosis := list(diagnosis_lines(result)):
        out.print()
    for line in diagnosis:
        print_line(out, line.text, line.style, f"  {line.heading:<12}")
    print_stored(out, folder)


def print_stored(out: Console, folder: Path) -> None:
    out.print(printable(f"\nStored in {folder}"), style="dim", soft_wrap=True)


def headline(result: Result) -> str:
    name = main_figure(result) or "throughput"
    figure = result.metrics[name]
    text = figure_text(result, margin=not is_wide(figure))  # the bounds follow
    if not (bounds := bounds_text(figure)):
        return f"{text}   no interval"
    within = figure.interval == "within_run"
    kind = "within this run" if within else f"between {len(result.repeats)} processes"
    return f"{text}   95% interval {kind}: {bounds}"


def _workload(result: Result) -> Iterator[tuple[str, str]]:
    """What trainmark took the model and the data to be, so that a user can see a mistake."""
    shapes = result.model.input_shapes or {}
    if shapes:
        sides = ("×".join(map(str, shape)) or "scalar" for shape in shapes.values())
        yield "Shapes", _first_few([" ".join(pair) for pair in zip(shapes, sides, strict=True)])
    if classes := result.data.classes:
        names = result.data.class_names
        yield "Classes", f"{classes:,}" + (f": {_first_few(names, classes)}" if names else "")
    if tokens := result.data.tokens:
        source = f", by the tokenizer {name}" if (name := result.data.tokenizer) else ""
        yield "Text", f"{tokens:,} tokens of a vocabulary of {result.data.vocabulary:,}{source}"
    if (total := result.value("parameters")) and result.value("throughput_per_device"):
        trained = result.value("trainable_parameters")
        share = f", of which {number(trained)} ({trained / total:.2%}) train" if trained else ""
        yield "Parameters", number(total) + share
    if optimizer := optimizer_name(result):
        yield "Optimizer", optimizer


def _first_few(items: Sequence[object], total: int | None = None) -> str:
    shown = items[:_MOST_LISTED]
    more = (total or len(items)) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {more:,} more" if more > 0 else "")


def _slowest_rank(result: Result) -> str | None:
    slowest = result.value("slowest_rank")
    if slowest is None or not 0 <= slowest < len(result.ranks):
        return None
    times = [rank.compute_time or rank.step_time or 0 for rank in result.ranks]
    spread = f"{duration(max(times))} per step, against {duration(min(times))} on the fastest"
    return f"rank {slowest} on {result.ranks[int(slowest)].host} computes for {spread}"


def _per_device(result: Result) -> str:
    rate, length = result.metrics["throughput_per_device"], result.spec.get("sequence_length")
    text = amount(rate.value, rate.unit) + (f" ({bounds})" if (bounds := bounds_text(rate)) else "")
    return text + (f" at sequence length {length:,}" if isinstance(length, int) else "")


def _details(result: Result) -> Iterator[tuple[str, str]]:
    value, is_broken_down = result.value, bool(result.diagnosis.time)
    if not value("throughput") and main_figure(result) and (more := own_figures(result)[1:]):
        yield "Also", _first_few([named_amount(name, result.metrics[name]) for name in more])
    if value("throughput_per_device"):
        yield "Per device", _per_device(result)
    if value("steps") and value("samples"):
        done = f"{number(value('samples'))} {result.metrics['samples'].unit}"
        steps = f"{number(value('steps'))} steps after {number(value('warmup_steps'))} of warm-up"
        yield "Measured", f"{done} in {duration(value('seconds'))}; {steps}"
    if len(result.repeats) > 1 and value("throughput"):
        yield "Processes", ", ".join(number(each.throughput) for each in result.repeats)
    if median := value("step_time_median"):
        yield "Step time", f"median {duration(median)}, p99 {duration(value('step_time_p99'))}"
    if bus := value("bus_bandwidth"):
        yield "Bus", f"{number(bus)} GB/s"
    if (share := value("exposed_communication")) is not None and not is_broken_down:
        yield "Exposed", f"{share:.1%} of the time waiting for communication"
    if text := _slowest_rank(result):
        yield "Slowest", text
    if first := value("time_to_first_step"):
        extra = value("compile_time")
        compiling = "" if extra is None else f", of which {duration(extra)} compiling and set-up"
        yield "First step", f"done after {duration(first)}{compiling}"
    if (passes := value("data_passes")) is not None:
        share = None if is_broken_down else value("input_wait")
        wait = "" if share is None else f"{share:.1%} of the time waiting; "
        yield "Input", f"{wait}{number(passes)} passes, {size(value('storage_bytes'))} from storage"
    kind = result.model.loss
    if "loss" in result.metrics:
        skipped = f"; {number(count)} steps skipped" if (count := value("skipped_steps")) else ""
        loss = "not finite" if value("loss") is None else number(value("loss"))
        yield "Loss", loss + (f" ({kind})" if kind else "") + skipped
    elif kind:
        yield "Loss", kind
    for name, prefix in (("On training", "train_"), ("Accuracy", "")):
        if (top_1 := value(f"{prefix}top_1_accuracy")) is not None:
            top_5 = value(f"{prefix}top_5_accuracy")
            yield name, f"top-1 {top_1:.2%}" + ("" if top_5 is None else f", top-5 {top_5:.2%}")
    if (held_out := value("eval_loss")) is not None:
        yield "Evaluation", f"loss {number(held_out)}, perplexity {number(value('perplexity'))}"
    if seconds := value("time_to_accuracy"):
        goal = result.spec.get("target_accuracy")
        target = f"{goal:.2%} " if isinstance(goal, int | float) else ""
        yield "Target", f"{target}reached after {duration(seconds)}"
    if saved := value("checkpoints"):
        stall = duration(value("checkpoint_stall_time"))
        yield "Checkpoints", f"{number(saved)} saved, each pausing training for {stall}"
    if cost := value("cost_per_million_samples"):
        yield "Cost", f"{number(cost)} {result.metrics['cost_per_million_samples'].unit}"
    yield from hardware_lines(result)
    yield from usage_lines(result)
