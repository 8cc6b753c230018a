"""A real training step on fake tensors and a fake process group: its memory and its messages."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainmark.core.reporter import Reporter
from trainmark.frameworks.torch.language import LanguageModel
from trainmark.frameworks.torch.runtime import TorchRuntime
from trainmark.frameworks.torch.trainer import TorchTrainer
from trainmark.spec.estimate import MemoryParts
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.trainer import CHUNK_ELEMENTS


class FakeCommunicator(Communicator):
    """Rank 0 of a job whose other ranks do the same."""

    device = torch.device("cpu")

    def __init__(self, size: int) -> None:
        self.size = size
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
        self.control = self.on_devices = dist.group.WORLD

    def exchange(self, value: Any) -> list[Any]:
        return [value] * self.size

    def sum(self, value: float) -> float:
        return value * self.size

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        with unset_fake_temporarily():
            return init_device_mesh("cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))


class Tracker(TorchDispatchMode):
    """Follows every storage, and what the collectives send, by the ring algorithm."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sent = 0.0
        self.changes: list[tuple[int, int]] = []  # a storage's number, and the bytes that it gained
        self.sizes: dict[int, int] = {}  # of the living ones, by number
        self._numbers: dict[int, int] = {}
        self._counter = itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.add.Tensor and _sums_gradients(*args[:2]):
            return args[0].detach()
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace:
            self._count_message(func.__name__, args, result)
        if "wait_tensor" not in func.__name__:  # a real one returns its input
            self.numbers(result if isinstance(result, Tensor) else tree_leaves(result))
        return result

    def numbers(self, tensors: Tensor | Iterable[Any]) -> set[int]:
        found = set()
        for each in [tensors] if isinstance(tensors, Tensor) else tensors:
            if isinstance(each, Tensor) and not each.is_meta:
                local = each._local_tensor if isinstance(each, DTensor) else each
                found.add(self.follow(getattr(local, "elem", local).untyped_storage()))
        return found

    def follow(self, storage: Any) -> int:
        if (number := self._numbers.get(id(storage))) is None:
            number = self._numbers[id(storage)] = next(self._counter)
            weakref.finalize(storage, self._release, id(storage))
        if change := storage.nbytes() - self.sizes.get(number, 0):
            self.sizes[number] = storage.nbytes()
            self.changes.append((number, change))
        return number

    def _release(self, key: int) -> None:
        number = self._numbers.pop(key)
        self.changes.append((number, -self.sizes.pop(number, 0)))

    def _count_message(self, name: str, arguments: Any, result: Any) -> None:
        passes = 2 if "allreduce" in name or "all_reduce" in name else 1
        if passes == 1 and not ("gather" in name or "reduce_scatter" in name):
            return
        groups = [each for each in arguments if isinstance(each, torch.ScriptObject)]
        by_name = dist.distributed_c10d._resolve_process_group  # type: ignore[attr-defined]
        ranks = (dist.ProcessGroup.unbox(groups[0]) if groups else by_name(arguments[-1])).size()
        whole = max(
            sum(each.nbytes for each in tree_leaves(part) if isinstance(each, Tensor))
            for part in (*arguments, result)
        )
        self.sent += passes * whole * (ranks - 1) / ranks

    def peak(self, without: set[int]) -> int:
        kept = (change for number, change in self.changes if number not in without)
        return max(itertools.accumulate(kept), default=0)

    def restart(self) -> None:
        self.changes, self.sent = list(self.sizes.items()), 0.0


def _sums_gradients(a: Tensor, b: Any) -> bool:
    """Autograd does that in place for real tensors alone, which matters for a tied embedding."""
    in_backward = torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
    is_like = type(a) is type(b) and (a.shape, a.dtype) == (b.shape, b.dtype)
    return in_backward and is_like and getattr(a, "placements", 0) == getattr(b, "placements", 0)


def _grouped_product(rows: Tensor, experts: Tensor, **_: Any) -> Tensor:
    """It keeps what the real one does, whose fake takes only bf16."""
    is_mixed = torch.is_autocast_enabled("cpu")
    return rows @ (experts.to(torch.get_autocast_dtype("cpu")) if is_mixed else experts)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """A GPU's kernel keeps only its input, where a CPU keeps two fp32 copies."""

    @staticmethod
    def forward(context: Any, x: Tensor, shape: Any, weight: Any, epsilon: Any) -> Tensor:
        context.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        return torch.empty_like(x), None, None if weight is None else torch.empty_like(weight), None


class TracingRuntime(TorchRuntime):
    """It builds a trainer for a GPU of this compute capability, or for a CPU, and runs nothing."""

    def __init__(
        self,
        spec: TrainSpec,
        plan: Plan,
        capability: tuple[int, int] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        super().__init__(spec, plan, FakeCommunicator(plan.worker_count))
        self._capability, self._stack, self.tracker = capability, stack, Tracker()

    def precisions(self) -> list[str]:
        if not self._capability:
            return super().precisions()
        since = {"bf16": (8, 0), "fp32": (0, 0), "tf32": (8, 0), "fp16": (0, 0), "fp8": (8, 9)}
        return [name for name, oldest in since.items() if self._capability >= oldest]

    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        return False

    def trainer(self, config: TrainConfig, model: Any) -> TorchTrainer:
        spec, tracker, resize = config.spec, self.tracker, torch.UntypedStorage.resize_

        def tracked_resize(storage: Any, size: int) -> Any:
            """How FSDP frees and takes back the gathered weights."""
            resize(storage, size)
            tracker.follow(storage)
            return storage

        patches: list[tuple[Any, str, Any]] = [
            (torch.UntypedStorage, "resize_", tracked_resize),
            (torch.nn.Module, "to", lambda module, *_, **__: module),  # it cannot move fake weights
            (torch.nn.functional, "grouped_mm", _grouped_product),
            (DeviceMesh, "__init__", unset_fake_temporarily()(DeviceMesh.__init__)),
        ]
        if self._capability:
            patches.append((torch.nn.functional, "rms_norm", _FusedRmsNorm.apply))
        for patch in patches:
            self._stack.enter_context(mock.patch.object(*patch, create=True))
        fake = self._stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self._stack.enter_context(tracker)
        if module := getattr(model, "module", None):  # a user's, which its trials needed for real
            _make_fake(module, fake)
            tracker.numbers([*module.parameters(), *module.buffers()])
        # DDP's buckets cannot be faked, so `step_memory` adds them.
        if not spec.splits_weights:
            config = dataclasses.replace(config, plan=Plan())
        trainer = super().trainer(dataclasses.replace(config, is_traced=True), model)
        if self._capability and isinstance(trainer.module, LanguageModel):
            trainer.module.loss.chunk_elements = CHUNK_ELEMENTS["gpu"]
        self._start_up = tracker.peak(set())
        return trainer

    def step_memory(self, trainer: Any, inputs: Any, labels: Any) -> tuple[MemoryParts, int]:
        """Also the bytes that this device sends."""
        spec, tracker, ranks = trainer.spec, self.tracker, self.communicator.size
        tracker.restart()
        tracker.numbers(tree_leaves([inputs, labels]))
        with _noting_gradients(trainer, tracker) as gradients:
            if not spec.trains:
                trainer.forward(inputs)
            if spec.accumulate > 1:
                trainer.train(inputs, labels, None)
                tracker.sent *= spec.accumulate - 1
            if spec.trains:
                trainer.train(inputs, labels, 1e-3)
        weights = tracker.numbers(v for key, v in trainer.variables.items() if "/" not in key)
        state = tracker.numbers(v for key, v in trainer.variables.items() if "/" in key)
        total, sent, gradient_bytes = tracker.peak(set()), tracker.sent, sum(gradients.values())
        if spec.strategy == "allreduce" and ranks > 1 and not spec.splits_weights:
            # The buckets are there throughout. With the stock preset they are a second copy.
            is_view = spec.preset == "tuned"
            total = gradient_bytes + (tracker.peak({*gradients}) if is_view else total)
            sent = gradient_bytes * (2 if spec.transfer == "fp32" else 1) * (ranks - 1) / ranks
        parts = MemoryParts(
            weights=sum(tracker.sizes.get(number, 0) for number in weights),
            gradients=gradient_bytes,
            optimizer=sum(tracker.sizes.get(number, 0) for number in state),
            activations=tracker.peak({*weights, *state, *gradients}),
            total=max(total, self._start_up),
        )
        return parts, round(sent)


@contextlib.contextmanager
def _noting_gradients(trainer: Any, tracker: Tracker) -> Iterator[dict[int, int]]:
    """The bytes of each storage that holds some when the optimizer takes them."""
    sizes: dict[int, int] = {}
    take = trainer._strategy.take_gradients

    def noted() -> Any:
        gradients = take()
        sizes.update({n: tracker.sizes.get(n, 0) for n in tracker.numbers(gradients.values())})
        return gradients

    with mock.patch.object(trainer._strategy, "take_gradients", noted):
        yield sizes


def _make_fake(module: torch.nn.Module, fake: FakeTensorMode) -> None:
    """Tied weights stay tied, since the mode remembers what it has converted."""
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            tensors |= {k: fake.from_tensor(v) for k, v in tensors.items() if v is not None}  # type: ignore[assignment]
