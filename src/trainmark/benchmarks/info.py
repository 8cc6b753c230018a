"""A worker's part in `trainmark info`: load the framework, and say what it lacks."""

import importlib.metadata
import importlib.util
import os

from trainmark.core.events import Facts
from trainmark.core.reporter import Reporter
from trainmark.core.result import Software
from trainmark.frameworks import FRAMEWORKS, GPU_EXPECTED_VARIABLE
from trainmark.frameworks.runtime import start_runtime
from trainmark.spec.base import InfoSpec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

OPTIONAL = {
    "jax": "--framework jax",
    "tensorflow": "--framework tensorflow and --loader tfdata",
    "torchvision": "--model torchvision:NAME and --loader dataloader",
    "timm": "--model timm:NAME",
}


def run(spec: InfoSpec, plan: Plan, report: Reporter) -> None:
    os.environ.pop(GPU_EXPECTED_VARIABLE)  # here a GPU that cannot be used is a finding
    versions: dict[str, str | None] = {}
    for module in dict.fromkeys([*OPTIONAL, spec.framework]):
        if importlib.util.find_spec(module):
            versions[module] = next(
                (d.version for d in importlib.metadata.distributions(name=module)), None
            )
        elif use := OPTIONAL.get(module):
            report.note(f"{module}, for {use}. Run `pip install {module}`.")
    report.emit(Facts(software=Software(installed=versions)))
    runtime = start_runtime(spec, plan, report)
    if not runtime.gpu:
        report.note(
            f"A GPU that {FRAMEWORKS[spec.framework].title} can use: runs will be on the CPU."
        )
    runtime.choose_compile(TrainSpec(framework=spec.framework), report)  # it notes what is missing
