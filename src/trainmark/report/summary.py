"""A Result in a few lines."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.diagnosis import diagnosis_lines
from trainmark.report.figures import bounds_text, coverage_text
from trainmark.report.hardware import hardware_lines
from trainmark.report.monitors import usage_lines
from trainmark.report.rates import figure_text, main_figure, named_amount, own_figures
from trainmark.report.text import duration, number, print_line, printable, size
from trainmark.report.titles import is_foreign, where, work

_MOST_LISTED = 8  # shapes, classes or figures; `results show --json` has them all
_OPTIMIZERS = {"momentum": "SGD with momentum", "sgd": "plain SGD"}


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
    for name, text, style in diagnosis:
        print_line(out, text, style, f"  {name:<12}")
    print_stored(out, folder)


def print_stored(out: Console, folder: Path) -> None:
    out.print(printable(f"\nStored in {folder}"), style="dim", soft_wrap=True)


def headline(result: Result) -> str:
    name = main_figure(result) or "throughput"
    figure, text = result.metrics[name], figure_text(result)
    if not (bounds := bounds_text(figure)):
        return f"{text}   no interval"
    within = figure.interval == "within_run"
    kind = "within this run" if within else f"between {len(result.repeats)} processes"
    return f"{text}   95% interval {kind}: {bounds}"


def _workload(result: Result) -> Iterator[tuple[str, str]]:
    """What trainmark took the model and the data to be, so that a user can see a mistake."""
    spec, shapes = result.spec, result.model.get("input_shapes") or {}
    if shapes:
        sides = ("×".join(map(str, shape)) or "scalar" for shape in shapes.values())
        yield "Shapes", _listed([" ".join(pair) for pair in zip(shapes, sides, strict=True)])
    if classes := result.data.get("classes"):
        names = result.data.get("class_names")
        yield "Classes", f"{classes:,}" + (f": {_listed(names, classes)}" if names else "")
    is_our_model = result.benchmark == "train" and not is_foreign(result)
    if is_our_model and not (spec["forward_only"] or spec["eval"]):
        yield "Optimizer", _OPTIMIZERS.get(spec["optimizer"], spec["optimizer"])


def _listed(items: Sequence[object], total: int | None = None) -> str:
    shown = items[:_MOST_LISTED]
    more = (total or len(items)) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {more:,} more" if more > 0 else "")


def _details(result: Result) -> Iterator[tuple[str, str]]:
    value, is_broken_down = result.value, bool(result.diagnosis.get("time"))
    if not value("throughput") and main_figure(result) and (more := own_figures(result)[1:]):
        yield "Also", _listed([named_amount(name, result.metrics[name]) for name in more])
    if value("steps") and value("samples"):
        done = f"{number(value('samples'))} {result.metrics['samples'].unit}"
        steps = f"{number(value('steps'))} steps after {number(value('warmup_steps'))} of warm-up"
        yield "Measured", f"{done} in {duration(value('seconds'))}; {steps}"
    if len(result.repeats) > 1 and value("throughput"):
        yield "Processes", ", ".join(number(each["throughput"]) for each in result.repeats)
    if median := value("step_time_median"):
        yield "Step time", f"median {duration(median)}, p99 {duration(value('step_time_p99'))}"
    if bus := value("bus_bandwidth"):
        yield "Bus", f"{number(bus)} GB/s"
    if (share := value("exposed_communication")) is not None and not is_broken_down:
        yield "Exposed", f"{share:.1%} of the time waiting for communication"
    if (slowest := value("slowest_rank")) is not None:
        times = [rank["compute_time"] or rank["step_time"] for rank in result.ranks]
        spread = f"{duration(max(times))} a step, against {duration(min(times))} on the fastest"
        yield (
            "Slowest",
            f"rank {slowest} on {result.ranks[int(slowest)]['host']} computes for {spread}",
        )
    if first := value("time_to_first_step"):
        extra = value("compile_time")
        compiling = "" if extra is None else f", of which {duration(extra)} compiling and set-up"
        yield "First step", f"done after {duration(first)}{compiling}"
    if (passes := value("data_passes")) is not None:
        share = None if is_broken_down else value("input_wait")
        wait = "" if share is None else f"{share:.1%} of the time waiting; "
        yield "Input", f"{wait}{number(passes)} passes, {size(value('storage_bytes'))} from storage"
    kind = result.model.get("loss")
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
    if seconds := value("time_to_accuracy"):
        target = f"{goal:.2%} " if (goal := result.spec.get("target_accuracy")) else ""
        yield "Target", f"{target}reached after {duration(seconds)}"
    if saved := value("checkpoints"):
        stall = duration(value("checkpoint_stall_time"))
        yield "Checkpoints", f"{number(saved)} saved, each pausing training for {stall}"
    if cost := value("cost_per_million_samples"):
        yield "Cost", f"{number(cost)} {result.metrics['cost_per_million_samples'].unit}"
    yield from hardware_lines(result)
    yield from usage_lines(result)
