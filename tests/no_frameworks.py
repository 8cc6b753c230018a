"""The pytest plugin of `make test-fast`: it fails if any process imports a framework."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

FRAMEWORKS = ("torch", "jax", "tensorflow", "mxnet")

# It leaves a record too, since the importer may catch the error.
STAND_IN = """
import os
with open(os.path.join(os.path.dirname(__file__), "imported"), "a") as file:
    print(os.environ.get("PYTEST_CURRENT_TEST", "Collection"), "imported", __name__, file=file)
raise ImportError("`make test-fast` has no frameworks. Mark this test `framework`.")
"""


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main():
    """Stand-ins come first on the path, of this process and of those that it starts."""
    folder = Path(tempfile.mkdtemp(prefix="no-frameworks-"))
    for name in FRAMEWORKS:
        (folder / f"{name}.py").write_text(STAND_IN)
    early = [f"A plugin imported {name}\n" for name in FRAMEWORKS if name in sys.modules]
    (folder / "imported").write_text("".join(early))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        try:
            status = yield
            imports = (folder / "imported").read_text()
        finally:
            shutil.rmtree(folder)
    print(imports, end="", file=sys.stderr)
    return status or (pytest.ExitCode.TESTS_FAILED if imports else pytest.ExitCode.OK)
