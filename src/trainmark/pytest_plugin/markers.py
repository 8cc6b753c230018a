"""What a test's markers ask of its runs, and when they skip it."""

from typing import Any

import pytest
from packaging.specifiers import SpecifierSet

from trainmark.gates.model import in_range
from trainmark.pytest_plugin.session import Session
from trainmark.spec.base import Spec


class Markers:
    def __init__(self, session: Session, test: pytest.Item, image: str | None) -> None:
        self._session, self._test, self._image = session, test, image

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"image": self._image} if self._image else {}
        for device in ("cpu", "gpu"):
            if self._test.get_closest_marker(f"{device}_only"):
                options["device"] = device
        if marker := self._test.get_closest_marker("framework_version"):
            options["framework"] = _range_of(*marker.args, **marker.kwargs)[0]
        return options

    def facts(self, spec: Spec) -> dict[str, Any]:
        """Only an image that lacks the framework is a reason to skip: a broken one fails."""
        __tracebackhide__ = True
        found = self._session.survey(spec)
        if "framework_version" not in found["software"]:
            cause = found["missing"][-1] if found["missing"] else "It did not start."
            if self._test.get_closest_marker("framework_version") and "is not installed" in cause:
                pytest.skip(cause)
            pytest.fail(f"Cannot load {spec.framework}. {cause}")
        return found

    def skip_unless_suited(self, spec: Spec) -> None:
        __tracebackhide__ = True
        if marker := self._test.get_closest_marker("framework_version"):
            name, versions = _range_of(*marker.args, **marker.kwargs)
            version = self.facts(spec)["software"]["framework_version"]
            if spec.framework != name or not in_range(version, versions):
                pytest.skip(f"needs {name}{versions}, not {spec.framework} {version}")
        if self._test.get_closest_marker("gpu_only"):
            machine = self.facts(spec)["machine"]
            # A card that the framework cannot use is a fault, except in an image made for CPUs.
            if not machine.get("gpu") and (spec.image or not machine.get("gpus")):
                pytest.skip("needs a GPU")
        is_for_cpu = self._test.get_closest_marker("cpu_only")
        if is_for_cpu and spec.image and self.facts(spec)["machine"].get("gpu"):
            pytest.skip("is for images without a GPU")


def _range_of(name: str, versions: str = "") -> tuple[str, SpecifierSet]:
    return name, SpecifierSet(versions)
