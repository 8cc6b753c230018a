"""What a launcher is: a way to start an agent somewhere. And the one that starts it here."""

import math
import sys

from trainmark.agent import boot


class Launcher:
    """This one starts the agent on this machine. Others override what differs."""

    host: str | None = None  # where it is not this machine
    # Its command starts `sh`, which reads the bootstrap script, and the user's files must travel.
    is_remote = False
    connect_timeout = math.inf  # seconds until the agent's first line

    def command(self) -> list[str]:
        return [sys.executable, boot.__file__, "agent"]

    def explain_exit(self, status: int, stderr: str, was_connected: bool) -> str:
        """Why the command ended before its agent had finished."""
        return f"The agent ended with status {status}.\n{stderr}"
