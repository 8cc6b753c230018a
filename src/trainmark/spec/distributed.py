"""The options of benchmarks that can use many devices and many hosts."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.base import Spec
from trainmark.spec.options import (
    NOT_NEGATIVE,
    Bounds,
    Needs,
    as_items,
    option,
)
from trainmark.spec.plan import Plan

MAX_DEVICES = 256

# A rendezvous in a file, for ranks that another launcher started on one machine.
FILE_RENDEZVOUS = "file:"

_GPUS_CONFLICT = "--gpus names the devices, so it contradicts --device or --devices."
_SEVERAL_HOSTS = Needs("--hosts-count above 1", lambda spec: spec.hosts_count > 1)


def _parse_devices(value: object) -> int | str:
    text = str(value).strip().lower()
    if text != "all" and not (text.isdecimal() and 1 <= int(text) <= MAX_DEVICES):
        raise ValueError(f"expected all, or a count from 1 to {MAX_DEVICES}, not {value!r}.")
    return text if text == "all" else int(text)


def _parse_gpus(value: object) -> tuple[int, ...]:
    parts = [part.strip() for item in as_items(value) for part in str(item).split(",")]
    if not all(map(str.isdecimal, parts)) or len(set(map(int, parts))) < len(parts):
        raise ValueError(f"expected different GPU numbers, as in 3,5, not {value!r}.")
    return tuple(map(int, parts))


def _parse_rendezvous(value: object) -> str:
    match = re.fullmatch(r"\S+:([0-9]{1,5})", text := str(value))
    if not text.startswith(FILE_RENDEZVOUS + "/") and not (match and 0 < int(match[1]) < 2**16):
        raise ValueError(f"expected HOST:PORT, not {value!r}.")
    return text


@dataclass(frozen=True, kw_only=True)
class DistributedSpec(Spec):
    group: ClassVar[str] = "Devices and hosts"

    devices: int | str | None = option(
        None,
        "placement",
        "Number of GPUs to use per host, or all. On a CPU, the number of ranks that share the "
        "cores.",
        parse=_parse_devices,
    )
    gpus: tuple[int, ...] = option(
        (),
        "placement",
        "Indices of the visible GPUs to use, such as 3,5. For a number of GPUs, use --devices.",
        parse=_parse_gpus,
    )
    each_device: bool = option(
        False, "placement", "Benchmark each device separately, one after another."
    )
    hosts_count: int = option(
        1,
        "placement",
        "Number of hosts in a multi-node job. Start the same command on each.",
        Bounds(at_least=1, at_most=65_536),
    )
    host_rank: int = option(
        0,
        "placement",
        "Index of this host in a multi-node job. Host 0 stores the result.",
        NOT_NEGATIVE,
        needs=_SEVERAL_HOSTS,
    )
    rendezvous: str | None = option(
        None,
        "placement",
        "Rendezvous address of a multi-node job: HOST:PORT on host 0.",
        parse=_parse_rendezvous,
    )
    peer_timeout: float = option(
        120.0,
        "setting",
        "Seconds to wait for a host that has not joined or has stopped responding.",
        Bounds(at_least=2),
    )

    def __post_init__(self) -> None:
        if not self.each and self.hosts_count == 1:
            object.__setattr__(
                self, "hosts_count", self.count if self.ec2 else len(as_items(self.host)) or 1
            )
        super().__post_init__()
        Plan.for_spec(self).check(self)

    def check_together(self) -> None:
        if self.is_ssh_job and self.hosts_count != self.host_count:
            raise UsageError(f"--host names {self.host_count} hosts, so drop --hosts-count.")
        if self.each and self.hosts_count > 1:
            raise UsageError("--each runs every host separately, so drop --hosts-count.")
        if self.gpus and self.devices not in (None, len(self.gpus)):
            raise UsageError(_GPUS_CONFLICT)

    def check_placement(self, plan: Plan) -> None:
        if plan.host_rank >= plan.hosts_count:
            raise UsageError(f"--host-rank must be below --hosts-count, {plan.hosts_count}.")
        if plan.hosts_count > 1 and not (plan.rendezvous or self.is_ssh_job):
            raise UsageError("A multi-node job needs --rendezvous HOST:PORT.")
        if plan.hosts_count > 1 and (self.framework != "torch" or self.each_device):
            hint = " Use --each to run every host separately." if self.is_ssh_job else ""
            raise UsageError(
                f"A multi-node job needs --framework torch, and cannot use --each-device.{hint}"
            )
        if plan.gpus and plan.device == "cpu":
            raise UsageError(_GPUS_CONFLICT)

    @property
    def is_sweep(self) -> bool:
        return self.each_device or self.each

    @property
    def is_ssh_job(self) -> bool:
        """Whether one launcher starts all of the job's hosts."""
        return self.host_count > 1 and not self.each

    def is_distributed(self, ranks: int) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class StrategyOptions:
    group: ClassVar[str] = "Strategy"

    strategy: Literal[
        "allreduce",
        "sharded",
        "hybrid_sharded",
        "parameter_server",
        "replicated_server",
        "independent",
    ] = option(
        "allreduce",
        "setting",
        "Distributed training strategy; allreduce is DDP, sharded is FSDP, and hybrid_sharded "
        "shards within each host and replicates across hosts.",
        needs=Needs("training", lambda spec: spec.trains),
    )

    @property
    def shards(self) -> bool:
        return self.strategy in ("sharded", "hybrid_sharded")

    @property
    def has_servers(self) -> bool:
        return self.strategy in ("parameter_server", "replicated_server")
