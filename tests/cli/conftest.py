import signal
import sys
from types import SimpleNamespace

import pytest

from trainmark.cli.main import app, main


@pytest.fixture
def invoke(monkeypatch, capsys):
    """Run the command line in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    monkeypatch.setattr(app, "help_formatter", None)  # to be restored

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["trainmark", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code or 0, out=out, err=err)

    return invoke
