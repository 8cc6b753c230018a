"""What the tests of one pytest session share."""

import itertools
from pathlib import Path
from typing import Any

from trainmark.runner.cloud import provisioned
from trainmark.runner.target_probe import probe_target, probed_options
from trainmark.spec.base import InfoSpec, Spec
from trainmark.spec.options import options_of
from trainmark.store import Store

_PLACES = {each.key for each in options_of(InfoSpec) if each.kind == "placement"}
_ENVIRONMENT = _PLACES - {"device", "label", "monitor", "upload"} | {"framework", "env"}


class Session:
    """All of a pytest session's runs count as one command's."""

    def __init__(self, results: str | None, start: Path) -> None:
        # From where pytest started, since tests change folder.
        self.store, self.numbers = Store(start / Store(results).path), itertools.count(1)
        self._surveys: dict[str, dict[str, Any]] = {}

    def survey(self, spec: Spec) -> dict[str, Any]:
        """Asks the framework where it would run, since an image's name is no evidence."""
        options = {key: value for key, value in spec.to_options().items() if key in _ENVIRONMENT}
        if (key := repr(options)) not in self._surveys:
            first = options | {"host": options["host"][:1], "each": False}
            with provisioned(spec := InfoSpec.from_options(first), ignore) as (plan, _):
                self._surveys[key] = probe_target(probed_options(spec, plan))
        return self._surveys[key]


def ignore(event: object) -> None:
    pass
