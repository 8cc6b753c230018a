"""Closed streams, and homes that are missing or cannot be written."""

import os
import stat
import subprocess
import sys

import pytest
from support import COMMAND

from trainmark.store import Store


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&-", "<&- >&- 2>&-"])
def test_a_closed_stream_breaks_nothing(closed):
    command = ["sh", "-c", f'"$@" {closed}', "sh", *COMMAND, "watch", "--", "echo", "hello"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    (result,) = Store().results(pytest.fail)
    assert result.status == "ok"


@pytest.mark.parametrize("home", ["", "/proc/nobody"], ids=["no home", "read-only home"])
def test_an_unusable_home_breaks_nothing(tmp_path, home):
    variables = {"TMPDIR": str(tmp_path), "TRAINMARK_RESULTS": str(tmp_path / "store")}
    # As under `docker run --user`, where the account has no entry in /etc/passwd either.
    no_account = "import pwd; pwd.getpwuid = {}.__getitem__; import trainmark.__main__"
    command = [sys.executable, "-c", no_account, "watch", "--", "true"]
    done = subprocess.run(
        command, env=variables | {"PATH": os.defpath} | ({"HOME": home} if home else {})
    )
    assert done.returncode == 0
    assert stat.S_IMODE((tmp_path / f"trainmark-cache-{os.getuid()}").stat().st_mode) == 0o700
