"""What the ranks of a job tell each other before it starts."""

import platform

from trainmark.accelerators.cuda import Gpu
from trainmark.core.errors import UsageError, require_hosts_agree
from trainmark.core.events import Reporter
from trainmark.machine.limits import cpu_model
from trainmark.spec.distributed import DistributedSpec
from trainmark.timing.communicator import Communicator


def agree_and_report(
    spec: DistributedSpec,
    gpu: Gpu | None,
    report: Reporter,
    communicator: Communicator,
    **terms: object,
) -> None:
    """Automatic choices follow the machine, so even equal requests must be compared again."""
    where = {"host": platform.node(), "gpu": gpu and gpu.uuid}
    where |= {"gpu_name": gpu and gpu.name, "cpu_model": cpu_model()}
    everyone = communicator.exchange([spec.shared_options() | terms, where])
    require_hosts_agree([theirs for theirs, _ in everyone], "rank")
    gpus = [at["gpu"] for _, at in everyone if at["gpu"]]
    if shared := next((each for each in gpus if gpus.count(each) > 1), None):
        raise UsageError(f"There are more ranks than GPUs: several were given {shared}.")
    report.emit("facts", spec=spec.to_record())
    if communicator.size > 1:
        report.emit("ranks", ranks=[{"rank": rank} | at for rank, (_, at) in enumerate(everyone)])
