"""Setting GPUs' clocks for a run, and putting them back.

Before a card is changed, a journal says how to restore it. A run holds the card's lock for as long
as it lives, so a journal whose lock is free is that of a run that was killed.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pynvml

from trainmark.accelerators.nvml import application_clocks, query_or_none
from trainmark.core.errors import RunError, UsageError
from trainmark.core.files import lock, replacing
from trainmark.core.paths import cache_dir

Clocks = tuple[int, int]  # memory and graphics, in MHz

SETTLING_SECONDS = 2.0

# Cards and drivers without application clocks answer so. The last is NVML_ERROR_DEPRECATED.
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, 26)
# Machines may share a home, and so the journals of each other's cards.
_NOT_HERE = (
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
)


def _journal_dir() -> Path:
    return cache_dir() / "gpu-clocks"


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds


class _Card:
    def __init__(self, uuid: str) -> None:
        self.uuid, self._handle = uuid, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._journal = _journal_dir() / f"{uuid}.json"

    @contextlib.contextmanager
    def claim(self, timeout: float) -> Iterator[bool]:
        _journal_dir().mkdir(exist_ok=True)
        try:
            held = lock(self._journal.with_suffix(".lock"), timeout)
        except BlockingIOError:
            held = None
        with held or contextlib.nullcontext():
            yield held is not None

    def _write_journal(self, **entry: Any) -> None:
        with replacing(self._journal) as partial:
            partial.write_text(json.dumps(entry | {"boot": _boot_id()}))

    def set(self, wanted: Clocks) -> str:
        """Returns the kind of clocks that were set."""
        self._require_support(wanted)
        try:
            before = application_clocks(self._handle)
            self._write_journal(before=before, wanted=wanted)
            self._change(pynvml.nvmlDeviceSetApplicationsClocks, *wanted)
        except pynvml.NVMLError as error:
            if error.value not in _UNSUPPORTED:
                raise
            self._lock(wanted)
            self._require(wanted, self._current)
            return "locked"
        self._require(wanted, lambda: application_clocks(self._handle))
        return "application"

    def _change(self, setter: Callable[..., None], *values: int) -> None:
        """The first change to a card. If that is refused, there is nothing to restore."""
        try:
            setter(self._handle, *values)
        except pynvml.NVMLError:
            self._journal.unlink()
            raise

    def _lock(self, wanted: Clocks) -> None:
        memory, graphics = wanted
        self._write_journal(locked=["Gpu"])
        self._change(pynvml.nvmlDeviceSetGpuLockedClocks, graphics, graphics)
        self._write_journal(locked=["Gpu", "Memory"])
        try:
            pynvml.nvmlDeviceSetMemoryLockedClocks(self._handle, memory, memory)
        except pynvml.NVMLError as error:
            self._write_journal(locked=["Gpu"])
            if error.value not in _UNSUPPORTED:  # or its memory has one speed, which is read back
                raise

    def _current(self) -> Clocks:
        read = pynvml.nvmlDeviceGetClockInfo
        return read(self._handle, pynvml.NVML_CLOCK_MEM), read(
            self._handle, pynvml.NVML_CLOCK_GRAPHICS
        )

    def _require_support(self, wanted: Clocks) -> None:
        lists = {
            "memory": query_or_none(pynvml.nvmlDeviceGetSupportedMemoryClocks, self._handle),
            "graphics": query_or_none(
                pynvml.nvmlDeviceGetSupportedGraphicsClocks, self._handle, wanted[0]
            ),
        }
        for (name, supported), value in zip(lists.items(), wanted, strict=True):
            if supported and value not in supported:
                near = sorted(sorted(supported, key=lambda each: abs(each - value))[:3])
                raise UsageError(
                    f"--gpu-clocks: {self.uuid} has no {name} clock of {value} MHz. "
                    f"The nearest are {', '.join(map(str, near))}."
                )

    def _require(self, wanted: Clocks, read: Callable[[], Clocks]) -> None:
        if not _wait_until(lambda: read() == wanted, SETTLING_SECONDS):
            found = ",".join(map(str, read()))
            raise RunError(f"--gpu-clocks: {self.uuid} accepted the clocks, but reports {found}.")

    def restore(self, left_behind: bool = False) -> bool:
        """Whether it had to. Clocks that were left behind may have been changed since."""
        if not self._journal.exists():
            return False
        entry = json.loads(self._journal.read_bytes())
        is_ours = entry["boot"] == _boot_id()
        if is_ours and left_behind and "wanted" in entry:
            is_ours = application_clocks(self._handle) == tuple(entry["wanted"])
        if is_ours and "before" in entry:
            self._restore_application_clocks(tuple(entry["before"]))
        for kind in entry.get("locked", []) if is_ours else []:
            getattr(pynvml, f"nvmlDeviceReset{kind}LockedClocks")(self._handle)
        self._journal.unlink()
        return bool(is_ours)

    def _restore_application_clocks(self, before: Clocks) -> None:
        pynvml.nvmlDeviceResetApplicationsClocks(self._handle)  # only this lets it boost again
        if application_clocks(self._handle) != before:
            pynvml.nvmlDeviceSetApplicationsClocks(self._handle, *before)


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        query_or_none(pynvml.nvmlShutdown)


@contextlib.contextmanager
def gpu_clocks(
    uuids: Sequence[str], wanted: Clocks, note: Callable[[str], None]
) -> Iterator[dict[str, str]]:
    """Inside, these cards have the clocks. Yields the kind that was set on each."""

    def restore(card: _Card) -> None:
        try:
            card.restore()
        except pynvml.NVMLError as error:
            note(
                f"The clocks of {card.uuid} could not be restored ({error}). "
                "The next run will try again."
            )

    kinds = {}
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_nvml())
            for card in map(_Card, uuids):
                # With a timeout, since any run that starts takes the lock for a moment.
                if not stack.enter_context(card.claim(SETTLING_SECONDS)):
                    raise UsageError(
                        f"--gpu-clocks: another run has set the clocks of {card.uuid}."
                    )
                card.restore(left_behind=True)
                stack.callback(restore, card)
                kinds[card.uuid] = card.set(wanted)
        except pynvml.NVMLError as error:
            needs_root = error.value == pynvml.NVML_ERROR_NO_PERMISSION
            hint = " Setting clocks requires root." if needs_root else ""
            raise UsageError(f"--gpu-clocks: NVML failed: {error}.{hint}") from None
        yield kinds


def restore_left_behind(note: Callable[[str], None]) -> None:
    """Undo what killed runs have set. Nothing here stops the run that calls it."""
    try:
        uuids = [file.stem for file in _journal_dir().glob("*.json")]
    except OSError:  # then no run could have written one
        return
    for uuid in uuids:
        try:
            with _nvml(), (card := _Card(uuid)).claim(0) as is_abandoned:
                if is_abandoned and card.restore(left_behind=True):
                    note(f"Restored the clocks of {uuid}, which a killed run had left set.")
        except (pynvml.NVMLError, OSError, ValueError) as error:
            if getattr(error, "value", None) not in _NOT_HERE:
                note(f"Cannot restore the clocks of {uuid}, which a killed run left set: {error}.")
