"""Strategies in which every rank holds the whole model and applies the averaged gradient."""

import contextlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket

from trainmark.frameworks.torch.distributed.reductions import TRANSFER_TYPES, Flat, Reducer
from trainmark.frameworks.torch.distributed.strategy import DistributedStrategy
from trainmark.training.optimizers import LATE, LOSS_SCALE
from trainmark.training.trainer import State


class DDP(DistributedStrategy):
    """DistributedDataParallel."""

    def wrap(self, module: nn.Module) -> nn.Module:
        self._parallel = nn.parallel.DistributedDataParallel(
            module,
            process_group=self.communicator.on_devices,
            broadcast_buffers=False,  # batch statistics stay with their device
            gradient_as_bucket_view=self.spec.preset == "tuned",
        )
        if self.spec.transfer != "fp32":
            self._parallel.register_comm_hook(None, self._all_reduce_compressed)
        # The backward pass reaches the first weight last: what follows is waiting.
        first = next(weight for weight in module.parameters() if weight.requires_grad)
        first.register_post_accumulate_grad_hook(self._note_end_of_computing)  # type: ignore[no-untyped-call]
        self._waiting = False
        return self._parallel

    def _note_end_of_computing(self, weight: Tensor) -> None:
        if self._parallel.require_backward_grad_sync and not self._waiting:
            self._waiting = True
            self.waits.mark()

    def _all_reduce_compressed(
        self, state: object, bucket: GradBucket
    ) -> torch.futures.Future[Tensor]:
        full = bucket.buffer()
        small = (full / self.communicator.size).to(TRANSFER_TYPES[self.spec.transfer])
        work: Any = dist.all_reduce(small, group=self.communicator.on_devices, async_op=True)
        done: torch.futures.Future[Tensor] = work.get_future().then(
            lambda sent: full.copy_(sent.value()[0])
        )
        return done

    def accumulating(self) -> contextlib.AbstractContextManager[Any]:
        return self._parallel.no_sync()

    def update(self, lr: float) -> None:
        if self._waiting:
            self._waiting = False
            self.waits.mark()
        super().update(lr)


class ExplicitAllReduce(DistributedStrategy):
    """The reduction options, after the backward pass or, if late, during the next one."""

    def begin(self) -> None:
        super().begin()
        self._reducer = Reducer(self.spec, self.communicator)
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        self._fresh = Flat(shapes, self.communicator.device)
        if self.spec.late_gradients:
            self._late = Flat(shapes, self.communicator.device)

    @torch.no_grad()
    def update(self, lr: float) -> None:
        flat, scale = self._fresh, self.variables.get(LOSS_SCALE)
        flat.fill(self.take_gradients())
        flat.buffer /= self.communicator.size  # before the sum, which fp16 might not hold
        if self.spec.late_gradients:
            with self.waiting():
                self.wait_for_background()
            # Kept, so that it outlives the other stream's use of it.
            self._scale_then = None if scale is None else scale.clone()
            self.in_background(partial(self._reduce, flat, self._scale_then))
            flat, self._late = self._late, flat
            self._fresh = flat
            if scale is not None:
                flat.buffer *= scale
        else:
            with self.waiting():
                self._reducer.sum(flat.parts)
        # Fused kernels need each gradient laid out as its weight is.
        self.optimizer.step(
            {name: _in_layout_of(self.weights[name], view) for name, view in flat.views.items()}, lr
        )

    def _reduce(self, flat: Flat, scale: Tensor | None) -> None:
        self._reducer.sum(flat.parts)
        if scale is not None:  # it may have changed by the time this is applied
            flat.buffer /= scale

    def extra_state(self) -> State:
        self.wait_for_background()
        late = self._late.views if self.spec.late_gradients else {}
        return {LATE + name: view.to("cpu", copy=True).numpy() for name, view in late.items()}

    def load(self, state: State) -> None:
        for name, view in self._late.views.items() if self.spec.late_gradients else ():
            if LATE + name in state:
                view.copy_(torch.from_numpy(state[LATE + name]))

    def finish(self) -> None:
        self.wait_for_background()


def _in_layout_of(weight: Tensor, gradient: Tensor) -> Tensor:
    if weight.is_contiguous():
        return gradient
    return torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
