"""The energy of the machine's CPU packages, from RAPL."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from trainmark.machine.limits import read_words
from trainmark.monitors.base import Channel, Target, UnavailableError, Value
from trainmark.monitors.kernel import KernelMonitor

POWERCAP = Path("/sys/class/powercap")


class Rapl(KernelMonitor):
    name = "rapl"
    channels: ClassVar = {"energy": Channel("W", "rate")}

    def start(self, target: Target) -> None:
        super().start(target)
        # The other zones are parts of a package, or hold the packages.
        packages = [
            zone
            for zone in POWERCAP.glob("intel-rapl:*")
            if "".join(read_words(zone / "name")).startswith("package")
        ]
        if not packages:
            raise UnavailableError("This machine shows no RAPL counters.")
        try:
            self._last = {zone: _microjoules(zone) for zone in packages}
        except PermissionError:
            raise UnavailableError("Only root may read this machine's RAPL counters.") from None
        self._total = 0

    def sample(self) -> Mapping[str, Value]:
        for zone, before in self._last.items():
            now = self._last[zone] = _microjoules(zone)
            wrapped = _microjoules(zone, "max_energy_range_uj") if now < before else 0
            self._total += now - before + wrapped
        return {"energy": self._total / 1e6}


def _microjoules(zone: Path, file: str = "energy_uj") -> int:
    return int((zone / file).read_text())
