import json
import sys

import pytest
from support import cli


@pytest.fixture
def watch():
    """The Result, as JSON data, of watching some Python source."""

    def watch(source, *flags, status="ok"):
        done = cli("watch", "--json", *flags, "--", sys.executable, "-S", "-c", source)
        result = json.loads(done.stdout)
        assert (result["status"], done.returncode) == (status, 0 if status == "ok" else 3), (
            done.stderr
        )
        return result | {"printed": done.stderr}

    return watch
