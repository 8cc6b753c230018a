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
from trainmark.core.events import Failure, Reporter
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator, receive_json
from trainmark.frameworks.torch.distributed.rendezvous import Rendezvous, open_store
from trainmark.frameworks.torch.distributed.shards import serve
from trainmark.machine import linux
from trainmark.spec.distributed import DistributedSpec
from trainmark.worker import exit_status
from trainmark.worker.cores import cores_of

# When one rank fails, the others complain of it. Their words wait this long for the real cause.
_ECHO = re.compile(r"gloo|Dist(Backend|Network|Store)Error|NCCL (error|communicator)", re.I)
_ECHO_SECONDS = 3.0
_POLL_SECONDS = 0.02


class RankSupervisor:
    def __init__(
        self,
        spec: DistributedSpec,
        run: Callable[..., None],
        reporters: list[Reporter],
        scratch: Path,
    ) -> None:
        self._spec, self._run, self._scratch = spec, run, scratch
        if getattr(spec, "strategy", None) in ("allreduce", "sharded") and not spec.serves_only:
            importlib.import_module("torch._dynamo")  # or every rank would, for seconds each
        self._living: dict[int, int] = {}  # ranks by process
        for rank, report in zip(spec.local_ranks, reporters, strict=True):
            if pid := os.fork():
                self._living[pid] = rank
            else:
                self._be_rank(rank, report)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the ranks may save, and would die with us
        terms = spec.shared_options() | {"the benchmark": spec.benchmark}
        if spec.serves_only:  # it is told the rest
            terms = {flag: terms[flag] for flag in ("--hosts-count", "--server-hosts")}
        loopback = os.environ.get("GLOO_SOCKET_IFNAME") == "lo"
        terms["whether the rendezvous is a loopback address"] = loopback
        self._rendezvous = Rendezvous(spec, scratch, terms)

    def _be_rank(self, rank: int, report: Reporter) -> NoReturn:
        spec, failure, go = self._spec, None, self._scratch / "go"
        exit_report = self._scratch / f"ending-{rank}"
        try:
            linux.die_with_parent()
            if hasattr(os, "sched_setaffinity") and (cores := cores_of(spec, rank)):
                os.sched_setaffinity(0, cores)
            while not go.exists():
                time.sleep(_POLL_SECONDS)
            prefix, terms = json.loads(go.read_text())
            if spec.serves_only:
                spec = dataclasses.replace(spec, devices=terms["--devices"])
                (rank,) = spec.local_ranks
            communicator = TorchCommunicator(
                spec, rank, dist.PrefixStore(f"{prefix}/ranks", open_store(spec, self._scratch))
            )
            if communicator.is_server and getattr(spec, "checkpoint_dir", None):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the workers need it to save
                report.emit("can_save", pid=None)
            if not communicator.is_server:
                self._run(spec, report, communicator)
            elif getattr(spec, "has_servers", False):
                serve(communicator)
            else:
                while told := receive_json(0):
                    report.emit("steps", **told)
            dist.barrier()  # one that left early would cut off what it had just sent
        except BaseException as error:
            failure = exit_status.of_exception(error)
        finally:
            exit_report.write_text(json.dumps(failure and [failure.status, failure.message]))
            linux.exit_now()

    def supervise(self, report: Reporter) -> Failure | None:
        """Wait for the ranks, or for the first real failure on any host."""
        rendezvous, spec = self._rendezvous, self._spec
        while not rendezvous.prefix:
            if failure := rendezvous.heard_failure or rendezvous.timed_out():
                return failure
            report.progress(
                "Waiting for the other hosts" if spec.hosts_count > 1 else "Starting ranks"
            )
            time.sleep(5 * _POLL_SECONDS)
        (self._scratch / "prefix").write_text(
            json.dumps([rendezvous.prefix, rendezvous.first_terms])
        )
        (self._scratch / "prefix").rename(self._scratch / "go")
        if spec.host_rank:
            report.progress(f"Running as host {spec.host_rank}")
        failure = self._watch()
        rendezvous.announce_end(failure)
        rendezvous.may_leave.wait(_ECHO_SECONDS if failure else spec.peer_timeout)
        return failure

    def _watch(self) -> Failure | None:
        rendezvous = self._rendezvous
        echo: Failure | None = None
        deadline = float("inf")
        while self._living or echo:
            for failure in self._new_failures():
                if failure.status != "failed" or not _ECHO.search(failure.message):
                    return failure
                echo, deadline = echo or failure, min(deadline, pauses.clock() + _ECHO_SECONDS)
            if (self._living or echo) and (
                heard := rendezvous.heard_failure or rendezvous.timed_out()
            ):
                return heard
            if echo and pauses.clock() > deadline:
                silent = ", ".join(map(str, rendezvous.heartbeats.silent(_ECHO_SECONDS - 1)))
                return Failure("failed", f"Lost host {silent}. {echo.message}") if silent else echo
            time.sleep(_POLL_SECONDS)
        return None

    def _new_failures(self) -> list[Failure]:
        failures: list[Failure] = []
        while self._living and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            rank, workers = self._living.pop(ended[0]), self._spec.worker_count
            who = f"Rank {rank}" if rank < workers else f"Server {rank - workers}"
            exit_report = self._scratch / f"ending-{rank}"
            if ended[1] or not exit_report.exists():
                failures.append(exit_status.of_exit(os.waitstatus_to_exitcode(ended[1]), who))
            elif said := json.loads(exit_report.read_text()):
                status, text = said
                failures.append(Failure(status, text if status == "refused" else f"{who}: {text}"))
        return failures
