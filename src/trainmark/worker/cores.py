"""Sharing the cores out among CPU ranks."""

from trainmark.machine.limits import physical_cores, usable_physical_cores
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan


def cores_of(spec: Spec, plan: Plan, rank: int) -> set[int] | None:
    """A CPU rank's own cores, under the tuned preset and if there are enough to go round."""
    if plan.device == "gpu" or spec.preset != "tuned" or plan.local_size > 1 or spec.threads:
        return None
    if rank >= plan.worker_count or plan.devices == 1:
        return None
    return share_of_cores(rank % plan.devices, plan.devices)


def share_of_cores(index: int, count: int) -> set[int] | None:
    cores = physical_cores()
    each = len(cores) // count
    # Under a quota we own no particular cores, and other jobs would pick the same ones.
    if not each or len(cores) > usable_physical_cores():
        return None
    return set().union(*cores[index * each :][:each])
