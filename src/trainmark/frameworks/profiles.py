"""The time of each operator, from the profile that a framework's `tracing` wrote."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Call(NamedTuple):
    thread: object
    start: float  # in microseconds, as is the length
    length: float
    name: str


def operator_totals(framework: str, path: Path, on_gpu: bool) -> dict[str, tuple[float, int]]:
    """Each one's seconds, without those of the operators that it calls, and its calls."""
    microseconds: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    open_calls: dict[object, list[Call]] = defaultdict(list)
    for call in sorted(_READERS[framework](path, on_gpu), key=lambda c: (c.start, -c.length)):
        callers = open_calls[call.thread]
        while callers and callers[-1].start + callers[-1].length <= call.start + call.length / 2:
            callers.pop()
        if callers:
            microseconds[callers[-1].name] -= call.length
        callers.append(call)
        microseconds[call.name] += call.length
        counts[call.name] += 1
    return {name: (max(0.0, microseconds[name]) / 1e6, count) for name, count in counts.items()}


def _chrome_events(path: Path) -> list[dict[str, Any]]:
    return list(json.loads(path.read_bytes())["traceEvents"])


def _call(event: dict[str, Any], name: str) -> Call:
    return Call((event["pid"], event["tid"]), event["ts"], event["dur"], name)


def _torch(path: Path, on_gpu: bool) -> Iterator[Call]:
    # Kernels, since a CUDA graph replays them without their operators.
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if on_gpu else ("cpu_op",)
    for index, event in enumerate(_chrome_events(path)):
        if event.get("cat") in kinds:
            call = _call(event, event["name"])
            # Kernels may overlap on one stream, but none calls another.
            yield call._replace(thread=index) if on_gpu else call


def _jax(path: Path, on_gpu: bool) -> Iterator[Call]:
    for event in _chrome_events(path):
        if event.get("ph") == "X" and "hlo_op" in event.get("args", {}):
            yield _call(event, re.sub(r"(\.\d+|\.clone)+$", "", event["name"]))


def _tensorflow(path: Path, on_gpu: bool) -> Iterator[Call]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    for plane in XSpace.FromString(path.read_bytes()).planes:
        for line in plane.lines if plane.name.startswith("/device:GPU") == on_gpu else ():
            for event in line.events:
                about = plane.event_metadata[event.metadata_id]
                # On the host, only an operator has a name for display, which is its type.
                if name := about.name if on_gpu else about.display_name:
                    start, length = event.offset_ps / 1e6, event.duration_ps / 1e6
                    yield Call((plane.id, line.id), start, length, name)


def _mxnet(path: Path, on_gpu: bool) -> Iterator[Call]:
    begun = {}
    for event in _chrome_events(path):
        if event.get("cat") == "operator":
            key = event["pid"], event["tid"], event["name"]
            if event["ph"] == "B":
                begun[key] = event["ts"]
            elif event["ph"] == "E":
                yield Call(key[:2], begun[key], event["ts"] - begun[key], event["name"])


_READERS: dict[str, Callable[[Path, bool], Iterator[Call]]] = {
    "torch": _torch,
    "jax": _jax,
    "tensorflow": _tensorflow,
    "mxnet": _mxnet,
}
