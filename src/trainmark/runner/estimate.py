"""The launcher's part in `trainmark plan`."""

from collections.abc import Mapping
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Listener, Resolved, of_type
from trainmark.core.result import Options
from trainmark.runner.target_probe import PROBED_OPTIONS, worker_events
from trainmark.spec.estimate import CardOptions, EstimateSpec, StepEstimate
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec


def estimate_step(options: Mapping[str, Any], listener: Listener) -> tuple[Options, StepEstimate]:
    """The run's options with its automatic choices, and what its step needs."""
    card = {each.key: options.get(each.key) for each in options_of(CardOptions)}
    asked = {key: value for key, value in options.items() if key not in card}
    spec = TrainSpec.from_options({"rendezvous": "localhost:1"} | asked)
    obstacles = {
        f"--framework {spec.framework}": spec.framework != "torch",
        f"--strategy {spec.strategy}": spec.has_servers,
        "--devices all, which needs a count": spec.devices == "all",
        "--ec2. Name its card with --gpu-model": spec.ec2,
        "--eval. Use --forward-only": spec.eval,
        "both a GPU and --device cpu": spec.device == "cpu" and any(card.values()),
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise UsageError(f"`trainmark plan` cannot plan for {obstacle}.")
    training = spec.to_options()
    place = {key: training[key] for key in PROBED_OPTIONS} | {"host": spec.host[:1]}
    place |= {"device": "cpu"} if any(card.values()) else {}
    own = {"model": spec.model, "training": training}
    events = worker_events(EstimateSpec.from_options(place | card | own), listener)
    (resolved,), (found,) = of_type(Resolved, events), of_type(StepEstimate, events)
    return Options.of(training).merged(resolved.options), found
