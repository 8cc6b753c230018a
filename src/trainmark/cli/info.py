"""`trainmark info`."""

from typing import Any

from trainmark.cli.common import Json, add_flags, print_json
from trainmark.core.errors import RunError, UsageError
from trainmark.report.progress import show_progress
from trainmark.report.text import console, print_facts, printable
from trainmark.runner.target_probe import PROBED_OPTIONS, probe_target
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of


def command(*, json: Json = False, **options: Any) -> None:
    """Show the machine and the software, and what is missing."""
    if len(options.get("host") or ()) > 1:
        raise UsageError("`trainmark info` shows one host at a time.")
    may_take_long = any(options.get(key) for key in ("host", "image", "with_"))
    with show_progress(quiet=not may_take_long) as listener:
        found = probe_target(options, listener)
    if found.error:
        raise RunError(found.error)
    if json:
        print_json({key: found[key] for key in ("machine", "software", "missing", "device")})
        return
    out = console()
    print_facts(out, "Machine", found.machine)
    print_facts(out, "Software", found.software)
    out.print("\nMissing", style="bold")
    for line in found.missing or ["Nothing."]:
        out.print(printable(f"  - {line}"), soft_wrap=True)


add_flags(command, [o for o in options_of(Spec) if o.key in PROBED_OPTIONS and o.key != "device"])
