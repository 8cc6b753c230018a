"""What the ranks of a job tell each other before it starts."""

import platform

from trainmark.core.errors import UsageError, refuse_differences
from trainmark.core.events import Reporter
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.frameworks.runtime import Runtime
from trainmark.timing.team import Team


def agree_and_report(
    spec: DistributedSpec, runtime: Runtime, report: Reporter, team: Team, **terms: object
) -> None:
    """Automatic choices follow the machine, so even equal requests must be compared again."""
    where = {"host": platform.node(), "gpu": runtime.gpu and runtime.gpu.uuid}
    everyone = team.exchange([spec.shared_options() | terms, where])
    refuse_differences([theirs for theirs, _ in everyone], "rank")
    gpus = [at["gpu"] for _, at in everyone if at["gpu"]]
    if shared := next((gpu for gpu in gpus if gpus.count(gpu) > 1), None):
        raise UsageError(f"There are more ranks than GPUs: several were given {shared}.")
    report.emit("facts", spec=spec.to_record())
    if team.size > 1:
        report.emit("ranks", ranks=[{"rank": rank} | at for rank, (_, at) in enumerate(everyone)])
