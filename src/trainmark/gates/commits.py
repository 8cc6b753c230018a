"""The commits between a history and a run, and the command that bisects them."""

import dataclasses
import shlex

from trainmark.core.result import Result
from trainmark.gates.model import Judgement
from trainmark.spec.command_line import flags_for, reproducing
from trainmark.stats.estimates import TOLERANCE

_NOT_FOR_BISECT = ("commit", "repeats", "label", "upload", "checkpoint_dir", "trace", "explain")


def with_commits(
    judgement: Judgement, good: Result, run: Result, tolerance: float | None
) -> Judgement:
    """`good` is the last run of the history that the run is held to."""
    old, new = good.source, run.source
    judgement = dataclasses.replace(judgement, reference_run=good.id)
    if not (old.commit and new.commit) or old.commit == new.commit:
        return judgement
    commits = [old.commit[:12], new.commit[:12]]
    command = None
    if has_own_code(run) and not run.spec.get("each"):
        options = {key: v for key, v in run.requested.items() if key not in _NOT_FOR_BISECT}
        words = [] if run.benchmark in ("train", "watch") else [run.benchmark]
        words += flags_for(run.benchmark, options)
        if judgement.metric != "throughput":
            words += ["--metric", str(judgement.metric)]
        if tolerance is not None and tolerance < TOLERANCE:
            words += ["--tolerance", f"{tolerance * 100:g}%"]
        if run.benchmark == "watch":
            words += ["--", *run.requested.command]
        command = shlex.join(["trainmark", "bisect", *commits, *words])
    return dataclasses.replace(judgement, commit_range="..".join(commits), bisect_command=command)


def has_own_code(run: Result) -> bool:
    """Whether a command can make the run again, and another commit would change what it runs."""
    is_local = not (run.requested.host or run.requested.get("ec2"))
    is_own = run.source.model_file or (
        is_local and (run.benchmark == "watch" or run.source.packages)
    )
    return bool(is_own and reproducing(run))
