"""The command line of the system's ssh."""

import re
from collections.abc import Sequence

from trainmark.core import secrets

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


def ssh_command(host: str, options: Sequence[str]) -> list[str]:
    """It starts a shell that reads its script from standard input."""
    flags = [word for option in (*options, *_DEFAULTS) for word in ("-o", option)]
    return ["ssh", "-T", *flags, "--", host, "exec sh"]


def timeout(options: Sequence[str]) -> float:
    """Seconds until a host's first word. ConnectTimeout alone starts anew for each address."""
    given = (re.fullmatch(r"ConnectTimeout=(\d+)", option, re.I) for option in options)
    seconds = next((int(found[1]) for found in given if found), _CONNECT_SECONDS)
    return (seconds or float("inf")) + _LOGIN_SECONDS


def explained(stderr_text: str, options: Sequence[str]) -> str:
    """What ssh printed, without the options' secrets, and with what to do about it."""
    for option, recorded in zip(options, map(secrets.masked_ssh_option, options), strict=True):
        if option != recorded:
            value = re.escape(option.partition("=")[2])
            stderr_text = re.sub(rf"(?<!\w){value}(?!\w)", secrets.HIDDEN, stderr_text, flags=re.I)
    return "\n".join([stderr_text, *(hint for sign, hint in _HINTS.items() if sign in stderr_text)])
