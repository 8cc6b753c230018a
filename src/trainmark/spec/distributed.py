"""The options of benchmarks that can use many devices and many hosts."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.base import Spec
from trainmark.spec.notation import parse_ranges
from trainmark.spec.options import (
    NOT_NEGATIVE,
    POSITIVE,
    Bounds,
    Needs,
    as_items,
    option,
    options_of,
)

MAX_DEVICES = 256

# A rendezvous in a file, for ranks that another launcher started on one machine.
FILE_RENDEZVOUS = "file:"

_SEVERAL_HOSTS = Needs("--hosts-count above 1", lambda spec: spec.hosts_count > 1)
_REDUCING = Needs(
    "PyTorch training with --strategy allreduce",
    lambda spec: (
        spec.benchmark == "allreduce"
        or (spec.framework == "torch" and spec.trains and spec.strategy == "allreduce")
    ),
)
_PARAMETER_SERVER = Needs(
    "PyTorch with --strategy parameter_server",
    lambda spec: spec.framework == "torch" and spec.strategy == "parameter_server",
)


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


def _parse_reduction(value: object) -> str:
    parse_ranges(str(value))
    return str(value).strip().lower()


@dataclass(frozen=True, kw_only=True)
class DistributedSpec(Spec):
    group: ClassVar[str] = "Devices and hosts"

    devices: int | str | None = option(
        None,
        "placement",
        "Ranks on this host, or all: one for each GPU, or CPU ranks that share out the cores.",
        parse=_parse_devices,
    )
    gpus: tuple[int, ...] = option(
        (),
        "placement",
        "Use these GPUs, as in 3,5, counted among the visible ones.",
        parse=_parse_gpus,
    )
    each_device: bool = option(False, "placement", "Measure each device by itself, in turn.")
    hosts_count: int = option(
        1, "placement", "Hosts in the job; start it on each.", Bounds(at_least=1, at_most=65_536)
    )
    host_rank: int = option(
        0,
        "placement",
        "This host's number. Host 0 stores the Result.",
        NOT_NEGATIVE,
        needs=_SEVERAL_HOSTS,
    )
    rendezvous: str | None = option(
        None, "placement", "HOST:PORT on host 0, where the hosts meet.", parse=_parse_rendezvous
    )
    peer_timeout: float = option(
        120.0,
        "setting",
        "Seconds to wait for a host that has not joined or is silent.",
        Bounds(at_least=2),
    )
    server_hosts: int = option(
        0,
        "placement",
        "The last hosts have no workers: each is one server or, without servers, an onlooker.",
        NOT_NEGATIVE,
        hidden=True,
    )
    device_index: int | None = option(None, "placement", "The turn of --each-device.", hidden=True)
    local_rank: int = option(0, "placement", "Among another launcher's tasks here.", hidden=True)
    local_size: int = option(1, "placement", "Another launcher's tasks here.", hidden=True)

    def __post_init__(self) -> None:
        if not self.each and self.hosts_count == 1:
            object.__setattr__(
                self, "hosts_count", self.count if self.ec2 else len(as_items(self.host)) or 1
            )
        super().__post_init__()

    def check_together(self) -> None:
        if self.is_ssh_job and self.hosts_count != self.host_count:
            raise UsageError(f"--host names {self.host_count} hosts, so drop --hosts-count.")
        if self.each and self.hosts_count > 1:
            raise UsageError("--each runs every host by itself, so drop --hosts-count.")
        if self.host_rank >= self.hosts_count:
            raise UsageError(f"--host-rank must be below --hosts-count, {self.hosts_count}.")
        if self.hosts_count > 1 and not (self.rendezvous or self.is_ssh_job):
            raise UsageError("A job on several hosts needs --rendezvous HOST:PORT.")
        if self.hosts_count > 1 and (self.framework != "torch" or self.each_device):
            raise UsageError(
                "A job on several hosts needs --framework torch, and no --each-device."
                + " --each runs every host by itself." * self.is_ssh_job
            )
        if self.gpus and (self.device == "cpu" or self.devices not in (None, len(self.gpus))):
            raise UsageError("--gpus names the devices, so it contradicts --device or --devices.")

    @property
    def is_sweep(self) -> bool:
        return self.each_device or self.each

    @property
    def is_ssh_job(self) -> bool:
        """Whether one launcher starts all of the job's hosts."""
        return self.host_count > 1 and not self.each

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        host, _, port = str(self.rendezvous).rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def device_count(self) -> int:
        """On this host, once the agent has resolved it."""
        return self.devices if isinstance(self.devices, int) else 1

    @property
    def worker_count(self) -> int:
        return (self.hosts_count - self.server_hosts) * self.device_count

    @property
    def server_count(self) -> int:
        return 0

    @property
    def is_distributed(self) -> bool:
        """Whether it runs as ranks of torch.distributed, and not as one process."""
        return True

    @property
    def serves_only(self) -> bool:
        return self.host_rank >= self.hosts_count - self.server_hosts

    @property
    def local_ranks(self) -> list[int]:
        """This host's processes. Servers are numbered after the workers, and dealt to hosts."""
        if self.serves_only:
            return [self.worker_count + self.host_rank - (self.hosts_count - self.server_hosts)]
        first, servers = (
            self.host_rank * self.device_count,
            range(self.server_count - self.server_hosts),
        )
        own_servers = [self.worker_count + k for k in servers[self.host_rank :: self.hosts_count]]
        return [*range(first, first + self.device_count), *own_servers]

    def shared_options(self) -> dict[str, Any]:
        """What every host must agree on: all but what may rightly differ between machines."""
        own = ("data", "checkpoint_dir", "trace", "env", "threads", "loader_threads", "timeout")
        common = ("device", "devices", "hosts_count", "servers", "server_hosts")
        return {
            each.flag: value
            for each, value in zip(options_of(type(self)), self.to_options().values(), strict=True)
            if each.key in common or (each.kind != "placement" and each.key not in own)
        } | {f"--{key}".replace("_", "-"): bool(getattr(self, key, None)) for key in own[:3]}


@dataclass(frozen=True, kw_only=True)
class ReductionOptions:
    group: ClassVar[str] = "Reduction"

    all_reduce_spec: str | None = option(
        None,
        "setting",
        "Algorithms by tensor size in elements, as in pscpu:2k:xring: nccl, collective, xring, "
        "pscpu or psgpu, each with an optional #SHARDS.",
        parse=_parse_reduction,
        needs=_REDUCING,
    )
    hierarchical_copy: bool = option(
        False,
        "setting",
        "Sum each half of the ranks on a leader, add the two, and copy back.",
        needs=_REDUCING,
    )
    repack: int | None = option(
        None,
        "setting",
        "Join all gradients, and cut them into this many equal buckets.",
        Bounds(at_least=1, at_most=65_536),
        needs=_REDUCING,
    )
    merge_small: int | None = option(
        None,
        "setting",
        "Join neighbouring gradients of at most this many bytes.",
        POSITIVE,
        needs=_REDUCING,
    )
    merge_group: int = option(
        10,
        "setting",
        "The most gradients that are joined into one.",
        POSITIVE,
        needs=Needs("--merge-small", lambda spec: spec.merge_small),
    )
    transfer: Literal["fp32", "fp16", "bf16"] = option(
        "fp32", "work", "The precision in which gradients travel.", needs=_REDUCING
    )

    def check_together(self) -> None:
        if self.all_reduce_spec and self.hierarchical_copy:
            raise UsageError(
                "--all-reduce-spec and --hierarchical-copy are two algorithms: pick one."
            )
        if self.repack and self.merge_small:
            raise UsageError("--repack joins every gradient, so --merge-small would do nothing.")

    @property
    def shapes_reduction(self) -> bool:
        return bool(
            self.all_reduce_spec or self.hierarchical_copy or self.repack or self.merge_small
        )


@dataclass(frozen=True, kw_only=True)
class StrategyOptions:
    group: ClassVar[str] = "Strategy"

    strategy: Literal[
        "allreduce", "sharded", "parameter_server", "replicated_server", "independent"
    ] = option(
        "allreduce",
        "setting",
        "How ranks share gradients and weights.",
        needs=Needs("training", lambda spec: spec.trains),
    )
    servers: int | None = option(
        None,
        "placement",
        "Server processes in the job. Default: one a host, or 0 where a local copy serves.",
        Bounds(at_least=0, at_most=MAX_DEVICES),
        needs=Needs(
            "--strategy parameter_server or replicated_server", lambda spec: spec.has_servers
        ),
    )
    parameter_device: Literal["cpu", "devices"] = option(
        "cpu",
        "setting",
        "Without servers, keep the variables on the CPU or spread over the devices.",
        needs=Needs(
            "--strategy parameter_server without servers",
            lambda spec: spec.strategy == "parameter_server" and not spec.server_count,
        ),
    )
    asynchronous: bool = option(
        False, "work", "Servers apply each worker's gradient as it comes.", needs=_PARAMETER_SERVER
    )
    staged: bool = option(
        False, "work", "Compute on weights fetched one step earlier.", needs=_PARAMETER_SERVER
    )
    late_gradients: bool = option(
        False, "work", "Apply each averaged gradient one step late.", needs=_REDUCING
    )

    @property
    def has_servers(self) -> bool:
        return self.strategy in ("parameter_server", "replicated_server")
