"""The GPUs in use, through NVML. Every figure is the whole device's, or the MIG instance's."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import pynvml

from trainmark.accelerators.nvml import query_or_none
from trainmark.machine.doubts import THROTTLE_BITS
from trainmark.monitors.base import Channel, Monitor, Target, UnavailableError, Unknown, Value
from trainmark.monitors.gpu_search import GpuSearch, find_handle

_SEARCH_SECONDS = 1.0
_MAX_XIDS_PER_SAMPLE = 100
_PERMANENT_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def _clock(kind: int) -> Callable[[Any], float]:
    return lambda card: pynvml.nvmlDeviceGetClockInfo(card, kind)


def _ecc(kind: int) -> Callable[[Any], float]:
    return lambda card: pynvml.nvmlDeviceGetTotalEccErrors(card, kind, pynvml.NVML_VOLATILE_ECC)


_ERRORS = Channel("errors/s", "count")
_FIELDS: dict[str, tuple[Channel, Callable[[Any], float]]] = {
    "utilization": (
        Channel("fraction"),
        lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100,
    ),
    "memory": (Channel("bytes"), lambda card: pynvml.nvmlDeviceGetMemoryInfo(card).used),
    "power": (Channel("W"), lambda card: pynvml.nvmlDeviceGetPowerUsage(card) / 1000),
    "energy": (
        Channel("W", "count"),
        lambda card: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000,
    ),
    "graphics_clock": (Channel("MHz"), _clock(pynvml.NVML_CLOCK_GRAPHICS)),
    "sm_clock": (Channel("MHz"), _clock(pynvml.NVML_CLOCK_SM)),
    "memory_clock": (Channel("MHz"), _clock(pynvml.NVML_CLOCK_MEM)),
    "temperature": (
        Channel("C"),
        lambda card: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
    ),
    "pcie_width": (Channel("lanes"), lambda card: pynvml.nvmlDeviceGetCurrPcieLinkWidth(card)),
    "ecc_corrected": (_ERRORS, _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)),
    "ecc_uncorrected": (_ERRORS, _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)),
}


class Card:
    def __init__(self, uuid: str) -> None:
        self.uuid, self._handle = uuid, find_handle(uuid)
        self._shared: Value = None
        self.xids: dict[int, int] = defaultdict(int)
        self._unsupported: dict[str, Unknown] = {}
        self._events: Any = None
        self._widest = 0.0

    def sample(self) -> dict[str, Value]:
        found: dict[str, Value] = {
            name: self._read(name, query) for name, (_, query) in _FIELDS.items()
        }
        reasons = self._read("throttled", pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        for name, bits in THROTTLE_BITS.items():
            known = not isinstance(reasons, Unknown)
            found[f"throttled_{name}"] = float(bool(reasons & bits)) if known else reasons
        found["xid_errors"] = self._read("xid_errors", self._count_xids)
        found["shared"] = self._shared
        if isinstance(width := found["pcie_width"], int):
            self._widest = max(self._widest, width)
        return {f"{self.uuid}/{name}": value for name, value in found.items()}

    def check_sharing(self, search: GpuSearch) -> None:
        self._shared = self._read("shared", search.is_shared)

    def _read(self, name: str, query: Callable[[Any], Any]) -> Any:
        if self._handle is None:
            return Unknown("NVML has no device with this UUID.")
        if name in self._unsupported:
            return self._unsupported[name]
        try:
            return query(self._handle)
        except pynvml.NVMLError as error:
            unknown = Unknown(f"NVML: {error}")
            if error.value in _PERMANENT_ERRORS:
                self._unsupported[name] = unknown
            return unknown

    def _count_xids(self, handle: Any) -> int:
        if self._events is None:
            events = pynvml.nvmlEventSetCreate()
            try:
                pynvml.nvmlDeviceRegisterEvents(
                    handle, pynvml.nvmlEventTypeXidCriticalError, events
                )
            except pynvml.NVMLError:
                pynvml.nvmlEventSetFree(events)
                raise
            self._events = events
            return 0
        try:
            for _ in range(_MAX_XIDS_PER_SAMPLE):
                code = pynvml.nvmlEventSetWait(self._events, 0).eventData
                self.xids[code] += 1
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                raise
        return sum(self.xids.values())

    def stop(self) -> Iterable[str]:
        if self._events is not None:
            query_or_none(pynvml.nvmlEventSetFree, self._events)
        if self.xids:
            yield f"{self.uuid} reported Xid errors: {', '.join(map(str, sorted(self.xids)))}."
        maximum = self._widest and query_or_none(pynvml.nvmlDeviceGetMaxPcieLinkWidth, self._handle)
        if maximum and self._widest < maximum:
            yield f"{self.uuid}'s PCIe link ran at x{self._widest}, of a possible x{maximum}."


class Gpu(Monitor):
    name = "gpu"
    channels: ClassVar = (
        {name: channel for name, (channel, _) in _FIELDS.items()}
        | {f"throttled_{name}": Channel("fraction") for name in THROTTLE_BITS}
        | {"xid_errors": _ERRORS, "shared": Channel("fraction")}
    )

    def start(self, target: Target) -> None:
        super().start(target)
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise UnavailableError(f"NVML: {error}") from None
        self._search, self._search_due = GpuSearch(target), 0.0
        self._cards: dict[str, Card] = {}

    def sample(self) -> Mapping[str, Value]:
        is_named = self.target.gpus is not None
        is_new = is_named and self._search.in_use() != list(self._cards)
        if is_new or time.monotonic() >= self._search_due:
            self._search_due = time.monotonic() + _SEARCH_SECONDS
            for uuid in self._search.in_use():
                if uuid not in self._cards:
                    self._cards[uuid] = Card(uuid)
            for card in self._cards.values():
                card.check_sharing(self._search)
        found = {name: v for card in self._cards.values() for name, v in card.sample().items()}
        if self.target.partners:
            both = Unknown("The GPU also held the process that this one took turns with.")
            found |= {f"{uuid}/memory": both for uuid in self._cards}
        return found

    def stop(self) -> Iterable[str]:
        notes = [note for card in self._cards.values() for note in card.stop()]
        query_or_none(pynvml.nvmlShutdown)
        if not self._cards:
            raise UnavailableError(self._search.why_none)
        if self._search.guessed:
            notes.append(
                "NVML cannot match GPUs to processes here, so the GPU figures are those of every "
                "device that the program could see."
            )
        return notes
