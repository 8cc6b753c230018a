"""`trainmark suite`."""

from typing import Annotated, Any

from cyclopts import Parameter

from trainmark.cli.check import VERDICT_STATUS, Junit, Markdown
from trainmark.cli.common import Json, Results, add_flags, print_json
from trainmark.cli.exits import NOT_OK
from trainmark.core.errors import RunError, UsageError
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of, parse_pairs

_FOR_EVERY_RUN = ("repeats", "timeout", "device", "python", "with", "env", "label", "gpu_clocks")


def command(
    file: Annotated[
        str, Parameter(help="A YAML file, or quick, cnn, frameworks, hardware, scaling or input.")
    ],
    /,
    *,
    dry_run: Annotated[
        bool, Parameter(help="List the runs without starting them.", show_default=False)
    ] = False,
    resume: Annotated[
        bool, Parameter(help="Skip what this suite's last command finished.", show_default=False)
    ] = False,
    data: Annotated[
        list[str] | None, Parameter(help="NAME=DIR, for the runs with that real_data. Repeatable.")
    ] = None,
    target: Annotated[
        list[str] | None, Parameter(help="Use only this one of the file's targets. Repeatable.")
    ] = None,
    junit: Junit = None,
    markdown: Markdown = None,
    json: Json = False,
    results: Results = None,
    **options: Any,
) -> int:
    """Run a matrix of benchmarks, and check the file's gates. Flags apply to every run."""
    from trainmark.report.gates import print_outcome, write_outcome
    from trainmark.report.suite import SuiteProgress, dry_run_rows, dry_run_text, print_rows
    from trainmark.report.text import console
    from trainmark.runner.cloud import check_access
    from trainmark.store import Store
    from trainmark.suites.file import SuiteOverrides, read_suite
    from trainmark.suites.run import SuiteRun

    try:
        folders = {name.lower(): path for name, path in parse_pairs(data or ()).items()}
    except ValueError:
        raise UsageError("--data takes NAME=DIR, as in imagenet=/data/imagenet.") from None
    given = {key.rstrip("_"): value for key, value in options.items()}
    suite = read_suite(file, SuiteOverrides(given, folders, target or ()))
    if (junit or markdown) and not suite.gates:
        raise UsageError("--junit and --markdown write verdicts, and this suite has no gates.")
    if dry_run:
        if json:
            print_json(dry_run_rows(suite))
        else:
            print(dry_run_text(suite))
        return 0
    check_access([entry.spec for entry in suite.entries if not entry.lacks_data])
    job = SuiteRun(suite, Store(results), SuiteProgress(suite))
    out = console(errors=json)
    try:
        job.run(resume)
    finally:  # after Ctrl-C too, or instances that cannot be removed
        print_rows(out, job.rows)
        if json:
            print_json([result.to_dict() for result in job.results])
        if job.outcome:
            out.print()
            print_outcome(out, job.outcome)
            write_outcome(job.outcome, junit, markdown)
    if not job.results:
        raise RunError("Every run of the suite was skipped.")
    if any(row.error for row in job.rows) or any(run.status != "ok" for run in job.results):
        return NOT_OK
    return VERDICT_STATUS[job.outcome.verdict] if job.outcome else 0


add_flags(
    command,
    [
        each
        for each in options_of(Spec)
        if not each.hidden and (each.key in _FOR_EVERY_RUN or each.group in ("Targets", "Cloud"))
    ],
)
