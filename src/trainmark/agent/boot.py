"""Run as a script in any interpreter: `python boot.py agent|observer|worker|estimate`.

It loads trainmark from beside itself and adds no folder to the import path, so the measured
environment needs no trainmark and has none of its packages shadowed.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

_ENTRY_POINTS = {
    "agent": "trainmark.agent.main",
    "observer": "trainmark.agent.observer",
    "worker": "trainmark.worker.main",
    "estimate": "trainmark.benchmarks.train.estimate",
}


def main() -> None:
    package = Path(__file__).resolve().parents[1]
    sys.path[:] = [each for each in sys.path if Path(each).resolve() != package / "agent"]
    found = importlib.util.spec_from_file_location("trainmark", package / "__init__.py")
    assert found
    assert found.loader
    module = sys.modules["trainmark"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    importlib.import_module(_ENTRY_POINTS[sys.argv.pop(1)]).main()


if __name__ == "__main__":
    main()
