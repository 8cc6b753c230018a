"""This host's ranks, forked from one process that has loaded PyTorch but started nothing."""

import dataclasses
import importlib
import json
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from trainmark.core import pauses
from trainmark.core.events import CanSave, Failure
from trainmark.core.reporter import Reporter
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator, receive_events
from trainmark.frameworks.torch.distributed.parameter_server import serve
from trainmark.frameworks.torch.distributed.rendezvous import Rendezvous, open_store
from trainmark.machine import linux
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.plan import Plan
from trainmark.worker import exit_status
from trainmark.worker.cores import cores_of

# When one rank fails, the others fail too. Their errors wait this long for the real cause.
_SECONDARY_ERROR = re.compile(
    r"gloo|Dist(Backend|Network|Store)Error|NCCL (error|communicator)", re.I
)
_SECONDARY_ERROR_SECONDS = 3.0
_POLL_SECONDS = 0.02


class RankSupervisor:
    def __init__(
        self,
        spec: DistributedSpec,
        plan: Plan,
        run: Callable[..., None],
        reporters: list[Reporter],
        scratch: Path,
    ) -> None:
        self._spec, self._plan, self._run, self._scratch = spec, plan, run, scratch
        wraps = getattr(spec, "strategy", None) == "allreduce" or getattr(spec, "shards", False)
        if wraps and not plan.is_server_host:
            importlib.import_module("torch._dynamo")  # or every rank would, for seconds each
        self._living: dict[int, int] = {}  # ranks by process
        for rank, report in zip(plan.local_ranks(spec), reporters, strict=True):
            if pid := os.fork():
                self._living[pid] = rank
            else:
                self._run_rank(rank, report)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the ranks may save, and would die with us
        terms = plan.shared_options(spec) | {"the benchmark": spec.benchmark}
        if plan.is_server_host:  # it gets the rest from rank 0
            terms = {flag: terms[flag] for flag in ("--hosts-count", "--server-hosts")}
        loopback = os.environ.get("GLOO_SOCKET_IFNAME") == "lo"
        terms["whether the rendezvous is a loopback address"] = loopback
        self._rendezvous = Rendezvous(plan, spec.peer_timeout, scratch, terms)

    def _run_rank(self, rank: int, report: Reporter) -> NoReturn:
        spec, plan, failure, go = self._spec, self._plan, None, self._scratch / "go"
        exit_report = self._scratch / f"ending-{rank}"
        try:
            linux.die_with_parent()
            if hasattr(os, "sched_setaffinity") and (cores := cores_of(spec, plan, rank)):
                os.sched_setaffinity(0, cores)
            while not go.exists():
                time.sleep(_POLL_SECONDS)
            prefix, terms = json.loads(go.read_text())
            if plan.is_server_host:
                plan = dataclasses.replace(plan, devices=terms["--devices"])
                (rank,) = plan.local_ranks(spec)
            store = open_store(plan, spec.peer_timeout, self._scratch)
            communicator = TorchCommunicator(
                spec, plan, rank, dist.PrefixStore(f"{prefix}/ranks", store)
            )
            if communicator.is_server and getattr(spec, "checkpoint_dir", None):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the workers need it to save
                report.emit(CanSave(None))
            if not communicator.is_server:
                self._run(spec, plan, report, communicator)
                communicator.release_controllers()
            elif getattr(spec, "has_servers", False):
                serve(communicator)
            else:
                for event in receive_events():
                    report.emit(event)
            dist.barrier()  # one that left early would cut off what it had just sent
        except BaseException as error:
            failure = exit_status.of_exception(error)
        finally:
            exit_report.write_text(json.dumps(failure and [failure.status, failure.message]))
            linux.exit_now()

    def supervise(self, report: Reporter) -> Failure | None:
        """Wait for the ranks, or for the first real failure on any host."""
        rendezvous, plan = self._rendezvous, self._plan
        while not rendezvous.prefix:
            if failure := rendezvous.remote_failure or rendezvous.timed_out():
                return failure
            report.progress(
                "Waiting for the other hosts" if plan.hosts_count > 1 else "Starting ranks"
            )
            time.sleep(5 * _POLL_SECONDS)
        (self._scratch / "prefix").write_text(
            json.dumps([rendezvous.prefix, rendezvous.first_terms])
        )
        (self._scratch / "prefix").rename(self._scratch / "go")
        if plan.host_rank:
            report.progress(f"Running as host {plan.host_rank}")
        failure = self._watch()
        rendezvous.announce_end(failure)
        rendezvous.may_leave.wait(_SECONDARY_ERROR_SECONDS if failure else self._spec.peer_timeout)
        return failure

    def _watch(self) -> Failure | None:
        rendezvous = self._rendezvous
        secondary: Failure | None = None
        deadline = float("inf")
        while self._living or secondary:
            for failure in self._new_failures():
                if failure.status != "failed" or not _SECONDARY_ERROR.search(failure.message):
                    return failure
                secondary, deadline = (
                    secondary or failure,
                    min(deadline, pauses.clock() + _SECONDARY_ERROR_SECONDS),
                )
            if (self._living or secondary) and (
                remote := rendezvous.remote_failure or rendezvous.timed_out()
            ):
                return remote
            if secondary and pauses.clock() > deadline:
                silent = ", ".join(
                    map(str, rendezvous.heartbeats.silent(_SECONDARY_ERROR_SECONDS - 1))
                )
                return (
                    Failure("failed", f"Lost host {silent}. {secondary.message}")
                    if silent
                    else secondary
                )
            time.sleep(_POLL_SECONDS)
        return None

    def _new_failures(self) -> list[Failure]:
        failures: list[Failure] = []
        while self._living and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            rank, workers = self._living.pop(ended[0]), self._plan.worker_count
            who = f"Rank {rank}" if rank < workers else f"Server {rank - workers}"
            exit_report = self._scratch / f"ending-{rank}"
            if ended[1] or not exit_report.exists():
                failures.append(exit_status.of_exit(os.waitstatus_to_exitcode(ended[1]), who))
            elif recorded := json.loads(exit_report.read_text()):
                status, text = recorded
                failures.append(Failure(status, text if status == "refused" else f"{who}: {text}"))
        return failures
