"""The process groups of a job, and JSON between its ranks. Nothing is pickled."""

import json
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainmark.core.errors import UsageError
from trainmark.core.events import Event, decode, encode
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import Communicator

# Ranks may wait for each other as long as they like: their hosts watch for hangs and deaths.
_FOREVER = timedelta(days=7)


class TorchCommunicator(Communicator):
    """The workers. Servers, whose ranks follow theirs, belong to `servers` alone."""

    def __init__(self, spec: DistributedSpec, plan: Plan, rank: int, store: Any) -> None:
        self.rank, self.size = rank, plan.worker_count
        self.is_server, on_gpu = rank >= self.size, plan.device == "gpu"
        self.device = torch.device("cpu")
        if on_gpu and not self.is_server:
            if torch.cuda.device_count() < plan.devices:
                found = torch.cuda.device_count()
                raise UsageError(f"PyTorch finds {found} usable GPU(s), not {plan.devices}.")
            self.device = torch.device("cuda", rank % plan.devices)
            torch.cuda.set_device(self.device)
        everyone = self.size + plan.server_count(spec)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=everyone, timeout=_FOREVER
        )
        workers, per_host = list(range(self.size)), plan.devices * plan.local_size
        self.server_ranks = list(range(self.size, everyone))
        self._controller_ranks = [] if getattr(spec, "has_servers", False) else self.server_ranks
        backend = self._backend = "nccl" if on_gpu else "gloo"
        # Gradients may travel on a second thread, so they never share a group with the loop.
        self.control = _group(workers)
        self.on_devices = _group(workers, backend)
        self.on_hosts = _group(workers) if on_gpu else self.on_devices
        self.servers = _group(self.server_ranks) if self.server_ranks else None
        self.host_leaders = workers[::per_host]
        self.host_leader, self.within_host = rank - rank % per_host, None
        if getattr(spec, "strategy", None) == "replicated_server":
            for leader in self.host_leaders:
                group = _group(workers[leader : leader + per_host], backend)
                self.within_host = group if leader == self.host_leader else self.within_host

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """The workers as a grid with these axes. Neighbouring ranks lie along the last."""
        grid, groups = torch.arange(self.size).view(*sizes.values()), []
        for axis, size in enumerate(sizes.values()):
            for ranks in grid.movedim(axis, -1).reshape(-1, size).tolist():
                group = self.on_devices if size == self.size else _group(ranks, self._backend)
                groups += [group] if self.rank in ranks else []
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=(*sizes,))

    def send_to_controllers(self, event: Event) -> None:
        for rank in self._controller_ranks if self.rank == 0 else ():
            send_json(encode(event), rank)

    def release_controllers(self) -> None:
        for rank in self._controller_ranks if self.rank == 0 else ():
            send_json(None, rank)

    def exchange(self, value: Any) -> list[Any]:
        own = _encode(value)
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(lengths, torch.tensor([len(own)]), self.control)
        padded = torch.full(
            (int(max(each.item() for each in lengths)),), ord(" "), dtype=torch.uint8
        )
        padded[: len(own)] = own
        texts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(texts, padded, self.control)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(total, group=self.control)
        return float(total)

    def swap(self, outgoing: Any, parts: dict[int, slice]) -> Any:
        sent = torch.as_tensor(outgoing)
        received, group = torch.empty_like(sent), self.on_devices if sent.is_cuda else self.on_hosts
        transfers = [
            dist.P2POp(operation, tensor[part], rank, group)
            for rank, part in parts.items()
            for operation, tensor in ((dist.irecv, received), (dist.isend, sent))
        ]
        for transfer in dist.batch_isend_irecv(transfers):
            transfer.wait()
        return received if isinstance(outgoing, Tensor) else received.numpy()

    def share_arrays(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        forms = {key: (array.shape, array.dtype.name) for key, array in arrays.items()}
        forms = self.exchange(forms if self.rank == 0 else None)[0]
        shared = arrays if self.rank == 0 else {key: np.empty(*form) for key, form in forms.items()}
        for key in forms:
            dist.broadcast(
                torch.from_numpy(shared[key].reshape(-1).view(np.uint8)), 0, self.control
            )
        return shared


def send_json(value: Any, rank: int) -> None:
    text = _encode(value)
    dist.send(torch.tensor([len(text)]), rank)
    dist.send(text, rank)


def receive_json(rank: int) -> Any:
    length = torch.zeros(1, dtype=torch.int64)
    dist.recv(length, rank)
    text = torch.empty(int(length), dtype=torch.uint8)
    dist.recv(text, rank)
    return json.loads(text.numpy().tobytes())


def receive_events() -> Iterator[Event]:
    """What rank 0 sends to a controller rank, until it is released."""
    while line := receive_json(0):
        if event := decode(json.loads(line)):
            yield event


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _group(ranks: list[int], backend: str = "gloo") -> Any:
    return dist.new_group(ranks, _FOREVER, backend)
