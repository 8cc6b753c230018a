"""The Plan: where one Result's processes run. The Spec says what was asked, and never changes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainmark.core import secrets
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of

_SHARED_PLACEMENT = ("device", "devices", "hosts_count", "server_hosts")
_HOST_PATHS = ("data", "checkpoint_dir", "trace")  # all hosts have one, or none does
_HOST_SETTINGS = ("env", "threads", "loader_threads", "timeout")
_RECORDED = (
    *("hosts_count", "host_rank", "server_hosts", "local_size", "local_rank"),
    *("rendezvous", "device_index"),
)


@dataclass(frozen=True, kw_only=True)
class Paths:
    """The Spec's files, as the measured host finds them once they are staged."""

    model: str | None = None
    monitors: tuple[str, ...] = ()
    data: str | None = None
    tokenizer: str | None = None  # or its name; by default, an hf: model's own
    checkpoint_dir: str | None = None
    trace: str | None = None
    requirements: tuple[str, ...] = ()  # of --with, which may be paths too

    @classmethod
    def of(cls, spec: Spec) -> "Paths":
        named = {
            key: getattr(spec, key, None) for key in ("model", "data", "checkpoint_dir", "trace")
        }
        source, _, name = (named["model"] or "").partition(":")
        own = name if named["data"] and source.lower() == "hf" else None
        named["tokenizer"] = getattr(spec, "tokenizer", None) or own
        return cls(**named, monitors=spec.monitor, requirements=spec.with_)


@dataclass(frozen=True)
class Checkout:
    """The temporary folder of --commit."""

    commit: str
    root: str
    directory: str  # where the agent runs


@dataclass(frozen=True, kw_only=True)
class Plan:
    # The runner decides these.
    repeats: int = 1
    size: int | None = None  # this point of a sweep over sizes
    device_index: int | None = None  # this point of --each-device
    hosts: tuple[str, ...] = ()  # to reach over SSH
    ssh_options: tuple[str, ...] = ()
    instance_group: str | None = None  # the EC2 instances that the hosts are
    deadline: float | None = None  # by which they must be done, in seconds since 1970
    hosts_count: int = 1  # under torchrun, srun or mpirun, each task counts as a host
    host_rank: int = 0
    server_hosts: int = 0  # the last ones, which run a parameter server or a controller alone
    local_size: int = 1  # another launcher's tasks on this machine
    local_rank: int = 0
    rendezvous: str | None = None
    paths: Paths = Paths()
    checkout: Checkout | None = None  # only on this machine

    # The agent decides these, since only the measured host knows its devices.
    device: Literal["auto", "cpu", "gpu"] = "auto"
    devices: int = 1  # on this host
    gpus: tuple[int, ...] = ()  # as --gpus numbers them

    @classmethod
    def for_spec(cls, spec: Spec) -> "Plan":
        """What follows from the Spec alone."""
        keys = ("hosts_count", "host_rank", "server_hosts", "rendezvous", "gpus")
        return cls(
            repeats=spec.repeats,
            hosts=spec.host,
            ssh_options=spec.ssh_option,
            paths=Paths.of(spec),
            device=spec.device,
            **{key: getattr(spec, key) for key in keys if hasattr(spec, key)},
        )

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        host, _, port = str(self.rendezvous).rpartition(":")
        return host.strip("[]"), int(port)

    def record(self, spec: Spec) -> dict[str, Any]:
        """The Spec's options as a Result records them, narrowed to this Plan's point."""
        record = spec.to_record()
        own: dict[str, Any] = {
            "repeats": self.repeats,
            "host": list(self.hosts),
            "ssh_option": [secrets.masked_ssh_option(text) for text in self.ssh_options],
            "each": False,
            "with": [secrets.without_credentials(text) for text in self.paths.requirements],
            "size": [self.size] if self.size else record.get("size"),
        }
        record |= {key: value for key, value in own.items() if key in record}
        if "hosts_count" in record:
            record |= {key: getattr(self, key) for key in _RECORDED}
        if getattr(spec, "records_largest_size", False):
            record["largest_size"] = max(spec.sweep_sizes) if len(spec.sweep_sizes) > 1 else None
        return record

    def check(self, spec: Spec) -> None:
        """Refuse a Spec that cannot run as placed. Any of its classes may have a check."""
        asked = getattr(spec, "devices", None)
        is_count = isinstance(asked, int) and not getattr(spec, "each_device", False)
        plan = dataclasses.replace(self, devices=asked or 1) if is_count else self
        for base in type(spec).__mro__:
            if check := vars(base).get("check_placement"):
                check(spec, plan)

    @property
    def worker_count(self) -> int:
        """The devices of the whole job."""
        return (self.hosts_count - self.server_hosts) * self.devices

    @property
    def is_server_host(self) -> bool:
        return self.host_rank >= self.hosts_count - self.server_hosts

    def server_count(self, spec: Spec) -> int:
        return self.server_hosts or spec.server_count(self.hosts_count)

    def is_distributed(self, spec: Spec) -> bool:
        """Whether it runs as ranks of torch.distributed, and not as one process."""
        return spec.is_distributed(self.hosts_count * self.devices)

    def local_ranks(self, spec: Spec) -> list[int]:
        """The ranks that this host's worker forks. Servers follow the workers, round-robin."""
        if not self.is_distributed(spec):
            return []
        if self.is_server_host:
            return [self.worker_count + self.host_rank - (self.hosts_count - self.server_hosts)]
        first, servers = self.host_rank * self.devices, self.server_count(spec) - self.server_hosts
        own_servers = range(self.host_rank, servers, self.hosts_count)
        return [*range(first, first + self.devices), *(self.worker_count + k for k in own_servers)]

    def shared_options(self, spec: Spec, resolved: Mapping[str, Any] = {}) -> dict[str, Any]:
        """By flag, what every host must agree on: all but what may differ between machines."""
        placement = {key: getattr(self, key) for key in _SHARED_PLACEMENT}
        values = spec.to_options() | placement | {"repeats": self.repeats}
        if self.size:
            values["size"] = [self.size]
        values |= resolved
        keys = {each.key for each in options_of(type(spec)) if each.kind != "placement"}
        keys = keys.difference(_HOST_SETTINGS).union(_SHARED_PLACEMENT, ["servers"])
        shared = {key: values.get(key) for key in keys}
        shared |= {key: bool(values.get(key)) for key in _HOST_PATHS}
        return {"--" + key.replace("_", "-"): value for key, value in shared.items()}
