"""`trainmark completion`."""

from typing import Literal

from trainmark.cli.main import app


def command(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes trainmark's commands and flags in this shell."""
    print(app.generate_completion(shell=shell))
    if shell == "bash":  # or it would no longer complete the paths that flags such as --data take
        print("compopt -o default trainmark")
