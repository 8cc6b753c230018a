"""Starting an agent through the system's ssh."""

import re
import signal
from collections.abc import Sequence

from trainmark.core import secrets
from trainmark.launchers.base import Launcher

_CONNECT_SECONDS = 10
_LOGIN_SECONDS = 3

# After the user's, since ssh keeps the first value that it meets.
_DEFAULTS = (
    "BatchMode=yes",  # nobody is there to answer, so an unknown host key is refused too
    f"ConnectTimeout={_CONNECT_SECONDS}",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=5",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_HINTS = {
    "Host key verification failed": "Connect once with ssh yourself, and check its host key.",
    "Permission denied (": "ssh must get in without a prompt: load the key with ssh-add, or name "
    "it with --ssh-option IdentityFile=FILE.",
}


class SshLauncher(Launcher):
    is_remote = True

    def __init__(self, host: str, options: Sequence[str]) -> None:
        self.host: str = host
        self.connect_timeout, self._options = _connect_timeout(options), options

    def command(self) -> list[str]:
        return ssh_command(self.host, self._options)

    def explain_exit(self, status: int, stderr: str, was_connected: bool) -> str:
        host, stderr = self.host, explain_stderr(stderr, self._options)
        if was_connected:
            return f"Lost {host}: ssh ended with status {status}.\n{stderr}"
        if status == -signal.SIGKILL:
            advice = "--ssh-option ConnectTimeout=SECONDS waits longer."
            return f"{host} did not answer within {self.connect_timeout:g} s. {advice}\n{stderr}"
        return f"Cannot {'reach' if status == 255 else 'start on'} {host}: {stderr}"


def ssh_command(host: str, options: Sequence[str]) -> list[str]:
    """It starts a shell that reads its script from standard input."""
    flags = [word for option in (*options, *_DEFAULTS) for word in ("-o", option)]
    return ["ssh", "-T", *flags, "--", host, "exec sh"]


def _connect_timeout(options: Sequence[str]) -> float:
    """Seconds until a host's first word. ConnectTimeout alone starts anew for each address."""
    given = (re.fullmatch(r"ConnectTimeout=(\d+)", option, re.I) for option in options)
    seconds = next((int(found[1]) for found in given if found), _CONNECT_SECONDS)
    return (seconds or float("inf")) + _LOGIN_SECONDS


def explain_stderr(stderr_text: str, options: Sequence[str]) -> str:
    """What ssh printed, without the options' secrets, and with what to do about it."""
    for option, recorded in zip(options, map(secrets.masked_ssh_option, options), strict=True):
        if option != recorded:
            value = re.escape(option.partition("=")[2])
            stderr_text = re.sub(rf"(?<!\w){value}(?!\w)", secrets.HIDDEN, stderr_text, flags=re.I)
    return "\n".join([stderr_text, *(hint for sign, hint in _HINTS.items() if sign in stderr_text)])
