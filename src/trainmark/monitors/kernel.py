"""What the monitors that read the kernel's files share."""

import sys

from trainmark.monitors.base import Monitor, Target, UnavailableError


class KernelMonitor(Monitor):
    """These share one thread, which refreshes the tree just before it samples them."""

    may_block = False

    def start(self, target: Target) -> None:
        if sys.platform != "linux":
            raise UnavailableError("This monitor needs Linux.")
        super().start(target)
