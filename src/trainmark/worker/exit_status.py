"""Why a process ended, as a status and a cause."""

import re
import signal
import traceback

from trainmark.core.errors import UsageError
from trainmark.core.events import Failure
from trainmark.machine.limits import out_of_memory_kills

_OUT_OF_MEMORY = re.compile(
    r"OutOfMemory|MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|out of memory|bad_alloc"
    r"|(can't|cannot|failed to) allocate (CPU )?memory|CUBLAS_STATUS_ALLOC_FAILED",
    re.I,
)
_KILLS_AT_START = out_of_memory_kills()


def of_exception(error: BaseException) -> Failure:
    if isinstance(error, UsageError):
        return Failure("refused", str(error))
    if isinstance(error, FloatingPointError):
        return Failure("invalid", str(error))
    traceback.print_exception(error)
    message = "".join(traceback.format_exception_only(error)).strip()
    return Failure("out_of_memory" if _OUT_OF_MEMORY.search(message) else "failed", message)


def of_exit(code: int, who: str) -> Failure:
    """For a process that exited without reporting why."""
    if code == -signal.SIGKILL and out_of_memory_kills() > _KILLS_AT_START:
        return Failure("out_of_memory", f"{who} was killed by the kernel because memory ran out.")
    if code < 0:
        return Failure("failed", f"{who} was killed by signal {-code} ({signal.strsignal(-code)}).")
    if code:
        return Failure("failed", f"{who} exited with status {code}.")
    return Failure("incomplete", f"{who} exited early, with status 0.")
