"""Which runs are comparable, and what differs between two of them."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainmark.core.errors import unknown_name
from trainmark.core.result import Result
from trainmark.spec import BENCHMARKS, recorded_options
from trainmark.spec.base import MonitorOptions, Spec, TimingOptions
from trainmark.spec.options import options_of

Key = tuple[tuple[str, Hashable], ...]

SIDE_LABEL = "ab_side"  # marks a trial of some setup, which is no part of a history

HARDWARE = ("cpu_model", "usable_cores", "gpu")
# What the work turned out to be, and the options that may differ only if it may too.
_DATA_OPTIONS = ("data", "split", "dataset")
_MODEL_OPTIONS = ("model", "classes", "image_size", "sequence_length", *_DATA_OPTIONS)
CONTENTS = {
    "parameters": _MODEL_OPTIONS,
    "input_shapes": ("batch_size", *_MODEL_OPTIONS),
    "data_examples": ("tokenizer", "sequence_length", *_DATA_OPTIONS),
    "data_bytes": _DATA_OPTIONS,
    "data_digest": _DATA_OPTIONS,
    "tokenizer_digest": ("tokenizer", "model", *_DATA_OPTIONS),
    "hidden_arguments": ("command",),
}
_CODE = ("model_file", "script", "packages")  # the digests in a Result's `source`
_ALLOWED_BY = CONTENTS | {
    "instance_type": HARDWARE,
    **{f"code.{name}": ("code",) for name in _CODE},
}
# Placement that is part of the hardware: what computes, and how many of them.
_COUNTED = ("device", "devices", "hosts_count", "server_hosts", "servers")
# These change how a speed is measured or recorded, and not the speed.
_INCIDENTAL = {
    *(each.key for each in options_of(TimingOptions) + options_of(MonitorOptions)),
    *("seed", "peer_timeout", "report_every", "trace", "checkpoint_dir", "checkpoint_keep"),
}
# But a total or a final loss depends on a run's length, and a trace adds time and memory.
_LENGTH = ("steps", "warmup", "min_time", "max_time")
_DEPENDS_ON = {
    **dict.fromkeys(("wall_time", "cpu_time", "cpu_energy", "gpu_energy"), (*_LENGTH, "trace")),
    **dict.fromkeys(("seconds", "loss", "top_1_accuracy", "top_5_accuracy"), _LENGTH),
    **dict.fromkeys(("eval_loss", "perplexity"), _LENGTH),
    **dict.fromkeys(("peak_memory", "gpu_peak_memory"), ("trace",)),
}
_PLACES = {each.key for each in options_of(Spec) if each.kind == "placement"} - set(_COUNTED)
_SECTIONS = ("work", "hardware", "settings", "code", "software", "machine")
_NEVER_LISTED = ("label", "rendezvous", "graph", "repeats", "commit")
_VOLATILE = ("uuid", "sm_clock_mhz", "memory_clock_mhz", "devices_chosen", "gpus_missing_because")


class Difference(NamedTuple):
    section: str  # work, hardware, settings, code, software or machine
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        a, b = ("none" if value is None else value for value in (self.a, self.b))
        if self.name != "commit":
            return f"{self.name}: {a} → {b}"
        whose = "trainmark's " if self.section == "software" else ""
        return f"{whose}commit: {a:.10} → {b:.10}"


def comparison_key(result: Result, may_differ: Collection[str] = (), settings: bool = True) -> Key:
    """Equal for runs of the same work and framework on the same models and counts of hardware.

    With `settings`, the settings that were asked for must match too. Automatic settings, versions,
    images and host names never count: their effect is what a comparison is meant to show.
    """
    facts = _work(result) | _hardware(result) | {"framework": result.spec.framework}
    if settings and is_ours(result):
        facts |= _changed(result.requested, _defaults(result.benchmark, "setting"))
    elif settings:
        facts["env"] = result.spec.get("env") or None
    kept = (name for name in facts if facts[name] is not None and not _allowed(name, may_differ))
    return tuple((name, _frozen(facts[name])) for name in sorted(kept))


def narrowed(key: Key, may_differ: Collection[str]) -> Key:
    """The `comparison_key` with this `may_differ`, from the one with none."""
    return tuple(fact for fact in key if not _allowed(fact[0], may_differ))


def _allowed(name: str, may_differ: Collection[str]) -> bool:
    causes = ("env",) if name.startswith("env.") else _ALLOWED_BY.get(name, ())
    return bool(may_differ) and any(each in may_differ for each in (name, *causes))


def _optional_facts(result: Result) -> dict[tuple[str, str], Any]:
    """By section and name. Not every Result records these, so only two that do can differ."""
    source = result.source
    facts = {
        ("work", "data_bytes"): result.data.bytes,
        ("work", "data_digest"): result.data.digest,
        ("work", "tokenizer_digest"): result.data.tokenizer_digest,
        ("work", "input_shapes"): result.model.input_shapes,
        ("work", "hidden_arguments"): source.hidden_arguments,
        **{("settings", f"env.{key}"): value for key, value in source.env.items()},
        **{("code", f"code.{key}"): source.get(key) for key in _CODE},
    }
    return {key: value for key, value in facts.items() if value is not None}


def conflicts(a: Result, b: Result, may_differ: Collection[str] = ()) -> list[Difference]:
    """The differences in contents, hidden settings and code that `comparison_key` cannot show."""
    theirs = _optional_facts(b)
    return [
        Difference(*key, value, theirs[key])
        for key, value in _optional_facts(a).items()
        if theirs.get(key, value) != value and not _allowed(key[1], may_differ)
    ]


def contents_key(result: Result, may_differ: Collection[str] = ()) -> Key:
    """Equal only for runs without `conflicts`."""
    facts = {name: value for (_, name), value in _optional_facts(result).items()}
    return tuple((n, _frozen(facts[n])) for n in sorted(facts) if not _allowed(n, may_differ))


def other_setup(runs: Sequence[Result], may_differ: Collection[str] = ()) -> list[Difference]:
    """What differs between two of these runs, if they must not be pooled."""
    setups = {
        (comparison_key(run, may_differ), software_key(run), contents_key(run, may_differ)): run
        for run in runs
    }
    for (key_a, a), (key_b, b) in itertools.combinations(setups.items(), 2):
        if key_a[:2] != key_b[:2] or conflicts(a, b, may_differ):
            return differences(a, b)
    return []


def length_key(result: Result, metric: str, may_differ: Collection[str] = ()) -> Key:
    """What must match for this metric alone."""
    asked = result.requested | {"trace": bool(result.requested.get("trace"))}
    return tuple(
        (key, asked.get(key)) for key in _DEPENDS_ON.get(metric, ()) if key not in may_differ
    )


def own_choices(result: Result) -> dict[str, Any]:
    """The work and the device that were left to the run, and what it chose."""
    asked = result.requested
    return {
        key: value
        for key, value in (_work(result) | _hardware(result)).items()
        if key in asked and asked[key] in (None, "auto") and value not in (None, "auto")
    }


def environment_key(result: Result) -> Hashable:
    """The software and the code that ran."""
    return software_key(result), *map(result.source.get, _CODE)


def software_key(result: Result) -> Hashable:
    asked = (_frozen(result.requested.get(key) or None) for key in ("image", "python", "with"))
    return *asked, result.software.image_id, result.software.framework_version


def place_key(result: Result) -> Hashable:
    """Tells apart the Results that one Spec gives for several hosts or devices."""
    return _frozen(result.spec.host or None), result.spec.device_index


def differences(a: Result, b: Result) -> list[Difference]:
    """Work and hardware first, then settings, code, software and machine."""
    found: dict[tuple[str, bool], Difference] = {}
    for (section, ours), (_, theirs) in zip(_sections(a), _sections(b), strict=True):
        for name in dict.fromkeys([*ours, *theirs]):
            values = ours.get(name), theirs.get(name)
            if section == "work":  # which leaves out what is at its default
                values = ours.get(name, a.spec.get(name)), theirs.get(name, b.spec.get(name))
            if section == "code" and not (a.source.commit and b.source.commit):
                continue  # unrecorded, which is no change
            if values[0] != values[1]:
                found.setdefault((name, section == "software"), Difference(section, name, *values))
    return sorted([*conflicts(a, b), *found.values()], key=lambda d: _SECTIONS.index(d.section))


def mismatches(
    a: Result, b: Result, metric: str, may_differ: Collection[str] = ()
) -> list[Difference]:
    """The differences in work and hardware, which make a comparison meaningless."""
    lengths = zip(*(length_key(each, metric, may_differ) for each in (a, b)), strict=True)
    return [Difference("work", key, old, new) for (key, old), (_, new) in lengths if old != new] + [
        each
        for each in differences(a, b)
        if each.section in ("work", "hardware") and not _allowed(each.name, may_differ)
    ]


def listed(found: Sequence[object], most: int = 4) -> str:
    text = "; ".join(map(str, found[:most]))
    return f"{text}; and {len(found) - most} more" if len(found) > most else text


def check_names(names: Iterable[str]) -> tuple[str, ...]:
    """What a user says may differ, as the keys that it has here."""
    known = {each.key for name in BENCHMARKS for each in recorded_options(name)}
    known |= {*HARDWARE, *CONTENTS, "instance_type", "code", "benchmark", "format", "name"}
    parts = (part.strip(" -") for name in names for part in name.split(","))
    keys = tuple(part.lower().replace("-", "_") for part in parts)
    for key in keys:
        if key not in known:
            raise unknown_name("option or hardware", key, known)
    return keys


def is_ours(result: Result) -> bool:
    """Or another program did the work, and its spec holds only what its output said."""
    return "preset" in result.spec and result.benchmark in BENCHMARKS


@functools.cache
def _defaults(benchmark: str, kind: str) -> dict[str, Any]:
    return {
        each.key: list(each.default) if isinstance(each.default, tuple) else each.default
        for each in recorded_options(benchmark)
        if each.kind == kind and each.key not in _INCIDENTAL and each.key != "graph"
    }  # a graph's fingerprint is in the model's name


def _changed(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Without defaults, so that runs from before an option existed still match."""
    return {
        key: options[key] for key, usual in defaults.items() if options.get(key, usual) != usual
    }


def _work(result: Result) -> dict[str, Any]:
    if is_ours(result):
        # The automatic rate follows the batch size, and would differ wherever that may.
        options = result.spec | {"learning_rate": result.requested.get("learning_rate")}
        work = _changed(options, _defaults(result.benchmark, "work"))
    else:
        others = {*_INCIDENTAL, *_PLACES, *_COUNTED, "framework", "env"}
        work = {key: value for key, value in result.spec.items() if key not in others}
    found = {"parameters": result.value("parameters"), "data_examples": result.data.examples}
    return {"benchmark": result.benchmark} | work | found


def _hardware(result: Result) -> dict[str, Any]:
    machine = result.machine
    gpu = machine.gpu.name if machine.gpu else None
    if not gpu and not is_ours(result):  # which may have used any of them
        gpu = _counted(card.name for card in machine.gpus) or None
    found: dict[str, Any] = {key: getattr(machine, key) for key in HARDWARE} | {"gpu": gpu}
    for key, each_rank in _hardware_of_ranks(result).items():
        if len(set(each_rank)) > 1:
            found[key] = _counted(each_rank)
    if not found["cpu_model"]:  # as in PerfKit's files, which name only the machine's type
        found["instance_type"] = machine.instance_type
        found["usable_cores"] = result.labels.get("num_cpus", found["usable_cores"])
    counts = {key: result.spec.get(key) or None for key in _COUNTED}
    return found | counts | {"hosts_count": counts["hosts_count"] or machine.get("vm_count")}


def _hardware_of_ranks(result: Result) -> dict[str, list[Any]]:
    hosts = [host for host in result.machine.hosts if host]
    names = {card.uuid: card.name for host in hosts or [result.machine] for card in host.gpus}
    gpus = [rank.gpu_name or names.get(rank.gpu) for rank in result.ranks]
    cpus = [host.cpu_model for host in hosts] or [rank.cpu_model for rank in result.ranks]
    cores = [host.usable_cores for host in hosts]
    return {"gpu": [*filter(None, gpus)], "cpu_model": cpus, "usable_cores": cores}


def _counted(names: Iterable[Any]) -> str:
    counts = Counter(map(str, names))
    return ", ".join(f"{count} × {name}" for name, count in sorted(counts.items()))


def _sections(result: Result) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "work", _work(result)
    yield "hardware", _hardware(result)
    options = {key: value for key, value in result.spec.items() if key not in _NEVER_LISTED}
    if result.requested.get("warmup") is None:  # a detected one differs every time
        options.pop("warmup", None)
    # The variables that trainmark set are among the software's too.
    changed = {key: value for key, value in result.settings.items() if key != "environment"}
    yield "settings", dict(_flat(changed | options))
    yield "code", {key: result.source.get(key) for key in ("commit", "branch", "dirty")}
    yield "software", dict(_flat(result.software))
    yield "machine", dict(_flat(result.machine))


def _flat(facts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in facts.items():
        if key in _VOLATILE or key == "gpu_topology":
            continue
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value != []:
            yield f"{prefix}{key}", value


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((key, _frozen(value[key])) for key in sorted(value))
    frozen: Hashable = tuple(map(_frozen, value)) if isinstance(value, list) else value
    return frozen


def belongs_in_history(result: Result) -> bool:
    return result.status == "ok" and SIDE_LABEL not in result.labels


def pooled(results: Iterable[Result]) -> list[list[Result]]:
    """Each run, with its reruns in the same suite. Oldest first."""
    pools: dict[Hashable, list[Result]] = defaultdict(list)
    for run in sorted(results, key=lambda result: result.id):
        if run.suite:
            entry = run.invocation, run.suite.key
            pools[entry, comparison_key(run), place_key(run)].append(run)
        else:
            pools[run.id].append(run)
    return list(pools.values())
