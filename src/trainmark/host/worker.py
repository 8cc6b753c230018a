"""A worker: one fresh process that runs one benchmark, and reports events on a private pipe."""

import faulthandler
import json
import os
import pkgutil
import re
import signal
import sys
import traceback

from trainmark.core.errors import UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.specs import BENCHMARKS, make_spec
from trainmark.host import linux

_OUT_OF_MEMORY = re.compile(
    r"OutOfMemory|MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|out of memory|bad_alloc"
    r"|(can't|cannot|failed to) allocate (CPU )?memory|CUBLAS_STATUS_ALLOC_FAILED",
    re.I,
)


def main() -> None:
    linux.die_with_parent()
    linux.volunteer_for_out_of_memory_kill()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks where we are before it ends a hang
    channel = int(sys.argv.pop(1))
    os.set_inheritable(channel, False)
    order = json.load(sys.stdin)
    report = Reporter(os.fdopen(channel, "w"), order["repeat"])
    try:
        spec = make_spec(order["benchmark"], order["options"])
        pkgutil.resolve_name(BENCHMARKS[spec.benchmark].run)(spec, report)
        report.emit("done")
    except UsageError as error:
        report.emit("failure", status=REFUSED, message=str(error))
    except FloatingPointError as error:
        report.emit("failure", status="invalid", message=str(error))
    except BaseException as error:
        traceback.print_exc()
        message = "".join(traceback.format_exception_only(error)).strip()
        status = "out_of_memory" if _OUT_OF_MEMORY.search(message) else "failed"
        report.emit("failure", status=status, message=message)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a framework's own shutdown takes up to seconds, and may hang
