"""Diagnosis of a finished run."""

from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.launch.link import Listener


def explained(spec: Spec, result: Result, show: Listener) -> Result:
    """With what the control runs of --explain found."""
    return result
