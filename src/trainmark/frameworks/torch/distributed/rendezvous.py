"""The key-value store through which hosts find each other, and learn of each other's failures."""

import json
import os
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainmark.core.errors import UsageError, require_hosts_agree
from trainmark.core.events import Failure
from trainmark.core.heartbeats import HeartbeatMonitor
from trainmark.spec.distributed import FILE_RENDEZVOUS
from trainmark.spec.plan import Plan

_BEAT_SECONDS = 0.5


def open_store(plan: Plan, timeout: float, scratch: Path, serve: bool = False) -> Any:
    """One host needs no port, so a file serves."""
    if plan.hosts_count == 1:
        return dist.FileStore(str(scratch / "store"), -1)
    assert plan.rendezvous
    if plan.rendezvous.startswith(FILE_RENDEZVOUS):
        return dist.FileStore(plan.rendezvous.removeprefix(FILE_RENDEZVOUS), -1)
    host, port = plan.rendezvous_address
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout)}
    if serve and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # or torchrun serves
        try:  # PyTorch's own socket would listen on every interface
            family = socket.getaddrinfo(host, port)[0][0]
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise UsageError(f"Host 0 cannot listen on {plan.rendezvous}: {error}") from None
        options |= {
            "is_master": True,
            "wait_for_workers": False,
            "master_listen_fd": listener.detach(),
        }
    return dist.TCPStore(host, port, **options)


class Rendezvous:
    """This host's place in the store. Calls block on a cut link, so a thread makes them."""

    def __init__(self, plan: Plan, timeout: float, scratch: Path, terms: dict[str, Any]) -> None:
        self.prefix: str | None = None  # of this job's keys, once every host has joined
        self.first_terms: dict[str, Any] = {}  # host 0's
        self.remote_failure: Failure | None = None
        self.may_leave = threading.Event()
        self._plan, self._scratch, self._terms = plan, scratch, terms
        self._timeout = timeout
        self._exit_status: Failure | tuple[()] | None = None
        # Host 0 watches all the others, and they watch it.
        watched = range(1, plan.hosts_count) if plan.host_rank == 0 else [0]
        self.heartbeats = HeartbeatMonitor(watched)
        self._absent = list(self.heartbeats.last_heard)
        threading.Thread(target=self._run, daemon=True).start()

    def announce_end(self, failure: Failure | None) -> None:
        self._exit_status = failure or ()

    def timed_out(self) -> Failure | None:
        plan = self._plan
        if not (silent := self.heartbeats.silent(self._timeout)):
            return None
        hosts, what = (
            (silent, "went silent for") if self.prefix else (self._absent, "did not join within")
        )
        names = ", ".join(map(str, hosts))
        return Failure(
            "timeout",
            f"Host {names} {what} {self._timeout:g} s (rendezvous {plan.rendezvous}).",
        )

    def _run(self) -> None:
        try:
            self._exchange_heartbeats(self._join())
        except UsageError as error:
            self.remote_failure = Failure("refused", str(error))
        except dist.DistError as error:
            if self.prefix and self._exit_status is None:
                self.remote_failure = self.timed_out() or Failure("failed", f"Lost host 0: {error}")
        self.may_leave.set()

    def _join(self) -> Any:
        plan = self._plan
        self._root = open_store(plan, self._timeout, self._scratch, serve=plan.host_rank == 0)
        # Another launcher's store outlives a run, so each run has keys of its own.
        prefix = f"trainmark/{self._root.add(f'trainmark/runs/{plan.host_rank}', 1)}"
        store = dist.PrefixStore(prefix, self._root)
        store.set(f"terms/{plan.host_rank}", json.dumps(self._terms))
        hosts = range(plan.hosts_count)
        while absent := [host for host in hosts if not store.check([f"terms/{host}"])]:
            self._absent = absent
            time.sleep(0.05)
        try:
            everyone = [json.loads(store.get(f"terms/{host}")) for host in hosts]
            self.first_terms = everyone[0]
            require_hosts_agree([everyone[0] | theirs for theirs in everyone], "host")
        except UsageError:
            time.sleep(2 * _BEAT_SECONDS)  # so that the others can read the terms too
            raise
        self.heartbeats = HeartbeatMonitor(self.heartbeats.last_heard)
        self.prefix = prefix
        return store

    def _exchange_heartbeats(self, store: Any) -> None:
        own, beats = self._plan.host_rank, dict.fromkeys(self.heartbeats.last_heard, 0)
        while self.heartbeats.last_heard:
            store.add(f"beats/{own}", 1)
            if self._exit_status is not None:
                if self._exit_status:
                    store.compare_set(
                        "failure",
                        "",
                        json.dumps([self._exit_status.status, self._exit_status.message]),
                    )
                store.set(f"ended/{own}", "")
                if own:
                    return
            for host in list(self.heartbeats.last_heard):
                if (count := store.add(f"beats/{host}", 0)) > beats[host]:
                    beats[host] = count
                    self.heartbeats.heard(host)
                if own == 0 and store.check([f"ended/{host}"]):
                    del self.heartbeats.last_heard[host]
            if store.check(["failure"]):
                status, message = json.loads(store.get("failure"))
                self.remote_failure = Failure(status, message)
            time.sleep(_BEAT_SECONDS)
