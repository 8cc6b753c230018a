"""How our programs end: each error's message, and the exit status."""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from trainmark.core.errors import RunError, UsageError

DIFFERS, BAD_INPUT, NOT_OK, INCONCLUSIVE, INTERRUPTED = 1, 2, 3, 4, 130


def warn(text: object, program: str = "trainmark") -> None:
    from trainmark.report.text import printable

    print(f"{program}: {printable(text)}", file=sys.stderr)


def run_and_exit(
    program: str, work: Callable[[], int | None], flag_error: type[Exception]
) -> NoReturn:
    """`flag_error` is what the program's parser raises for bad flags."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the characters of a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = work()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (flag_error, UsageError, RunError, OSError) as error:
        warn(error, program)
        status = NOT_OK if isinstance(error, RunError | OSError) else BAD_INPUT
    sys.exit(status)


def _open_closed_streams() -> None:
    """As after `>&-`. Or the next file to be opened would take the stream's place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
