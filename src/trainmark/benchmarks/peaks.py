"""The peaks of all the devices that a job runs on."""

import os
import platform

from trainmark.accelerators.cuda import Gpu, cuda_device
from trainmark.accelerators.datasheets import datasheet_tflops
from trainmark.core.events import PeakUsed
from trainmark.core.reporter import Reporter
from trainmark.core.result import Peak
from trainmark.frameworks import FRAMEWORKS
from trainmark.machine import peaks
from trainmark.machine.limits import allowed_cpus
from trainmark.spec.base import Spec
from trainmark.timing.communicator import Communicator

COPY = "copy"  # in GB/s


def matmul(precision: object) -> str:
    """In GFLOP/s."""
    return f"matmul-{precision}"


def datasheet_flops(
    gpu: Gpu, precision: str, devices: int, communicator: Communicator
) -> float | None:
    """FLOP/s of the job's cards together; None unless each is known. Every rank calls it."""
    others = map(cuda_device, range(1, devices if communicator.size == 1 else 1))
    own = [[card.uuid, datasheet_tflops(card, precision)] for card in (gpu, *others)]
    cards = dict(pair for each in communicator.exchange(own) for pair in each)  # ranks may share
    return 1e12 * sum(cards.values()) if all(cards.values()) else None


class Peaks:
    """A GPU has its own, and a host's CPU ranks share theirs. Every rank makes each call."""

    def __init__(
        self, spec: Spec, communicator: Communicator, *, gpu: Gpu | None, devices: int, threads: int
    ) -> None:
        # In a distributed job each rank has one device; otherwise this process has them all.
        devices = devices if communicator.size == 1 else 1
        pools = devices if FRAMEWORKS[spec.framework].threads_per_device else 1
        own = [platform.node(), sorted(allowed_cpus()), threads * pools]
        everyone = communicator.exchange(own)
        self.ranks_here = [rank for rank, each in enumerate(everyone) if each[0] == own[0]]
        self.cpus = sorted({cpu for rank in self.ranks_here for cpu in everyone[rank][1]})
        self._communicator, self._sharers = (
            communicator,
            [communicator.rank] if gpu else self.ranks_here,
        )
        if gpu:
            others = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[1:devices]
            cards = [gpu, *(gpu._replace(uuid=uuid) for uuid in others)]
            self._hardware = [peaks.gpu_hardware(card, spec.gpu_clocks) for card in cards]
        else:
            threads = sum(everyone[rank][2] for rank in self.ranks_here)
            self._hardware = [peaks.cpu_hardware(self.cpus, threads)]

    def of_job(self, what: str, report: Reporter | None = None) -> float | None:
        """None unless every device has one. It is reported with the oldest one's date."""
        own = [peaks.load_peak(what, each) for each in self._hardware if self._leads]
        everyone = self._communicator.exchange(
            [peak and [peak.rate, peak.measured] for peak in own]
        )
        found = [peak for each in everyone for peak in each]
        if not all(found):
            return None
        rates, dates = zip(*found, strict=True)
        if report:
            unit = "GB/s" if what == COPY else "GFLOP/s"
            report.emit(PeakUsed(Peak(value=sum(rates), unit=unit, measured=min(dates))))
        return float(sum(rates))

    def save_peak(self, what: str, rank_rates: list[float]) -> None:
        # Those that finish first leave more for the others, so the slowest stands for all.
        rate = min(rank_rates[rank] for rank in self._sharers) * len(self._sharers)
        if self._leads:
            peaks.save_peak(what, self._hardware[0], rate)

    @property
    def _leads(self) -> bool:
        return self._communicator.rank == self._sharers[0]
