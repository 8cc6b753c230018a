"""Cross-entropy after a linear head, for a few tokens at a time, so whole logits never exist."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from trainmark.frameworks.torch.products import Product, library_product
from trainmark.training.config import TrainConfig
from trainmark.training.trainer import CHUNK_ELEMENTS, IGNORED_LABEL, MIN_TOKENS

_ALIGNMENT = 64  # tensor cores are several times slower on a vocabulary such as GPT-2's 50,257


def _exponentials(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the logits less their maxima, in place in fp32. Also those maxima, and the log-sums."""
    wide = logits.float()
    maxima = wide.amax(1)
    wide = wide.sub_(maxima[:, None]).exp_()
    return wide.to(logits.dtype), maxima, wide.sum(1).log() + maxima


@dataclass
class ChunkedLoss:
    """Called with the hidden states, the head's weight and bias, and the labels."""

    dtype: torch.dtype
    chunk_elements: int
    aligns: bool = False
    product: Product = library_product
    exponentials: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]] = _exponentials
    # Under tensor parallelism: the ranks that share the vocabulary, and our first token in it.
    group: Any = None
    first_token: int = 0
    # After `look_up`: where the head's gradient waits for the embedding's to be added to it.
    _tied_gradient: list[Tensor] | None = None

    @classmethod
    def for_config(cls, config: TrainConfig, dtype: torch.dtype, product: Product) -> "ChunkedLoss":
        aligns = config.device == "gpu" and dtype != torch.float32
        loss = cls(dtype, CHUNK_ELEMENTS[config.device], aligns, product)
        if config.compile:
            loss.exponentials = torch.compile(_exponentials, dynamic=False)
        return loss

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        inputs = x.flatten(0, -2), weight, bias
        wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in inputs]
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            loss, gradients = self._sums(*inputs, labels.flatten(), wanted)
            count = (labels != IGNORED_LABEL).sum().clamp(min=1)
        tied, self._tied_gradient = self._tied_gradient, None
        mean: Tensor = _WithGradients.apply(loss, count, gradients, tied, *inputs)
        return mean

    def look_up(self, embedding: Any, tokens: Tensor) -> Tensor:
        """For a table that is the head's weight too, and so needs no second gradient."""
        self._tied_gradient = []
        rows: Tensor = _TiedLookUp.apply(
            embedding.weight, tokens, embedding.padding_idx, self._tied_gradient
        )
        return rows

    def _sums(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, wanted: list[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The loss and its gradients, summed over tokens: each chunk's logits serve both."""
        size, counts = len(weight), labels != IGNORED_LABEL
        labels = labels - self.first_token
        labels = labels.where(counts & (labels >= 0) & (labels < size), -1)
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        if padding := -size % _ALIGNMENT * self.aligns:
            bias = weight.new_zeros(size) if bias is None else bias
            weight = functional.pad(weight, (0, 0, 0, padding))
            bias = functional.pad(bias, (0, padding), value=-math.inf)
        chunks = math.ceil(len(x) / max(MIN_TOKENS, self.chunk_elements // size))
        loss, for_x = x.new_zeros((), dtype=torch.float32), []
        for_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        for_bias = weight.new_zeros(len(weight), dtype=torch.float32)
        parts = (each.chunk(chunks) for each in (x.to(self.dtype), labels, counts))
        for rows, own, counted in zip(*parts, strict=True):
            logits = self.product(rows, weight, bias)
            columns, is_here = own.clamp(min=0)[:, None], own >= 0
            chosen = logits.gather(1, columns)[:, 0].float().where(is_here, 0)
            logits, maxima, log_sums = self.exponentials(logits)
            if self.group:
                log_sums, chosen = self._over_vocabulary(log_sums, chosen)
            loss += (log_sums - chosen).where(counted, 0).sum()
            if any(wanted):  # they become their gradient: the softmax less the one-hot labels
                logits *= ((maxima - log_sums).exp() * counted).to(self.dtype)[:, None]
                at_labels = (chosen - log_sums).expm1().to(self.dtype).where(is_here, logits[:, 0])
                logits.scatter_(1, columns, at_labels[:, None])
            if wanted[0]:
                for_x.append(self.product(logits, weight.t(), None))
            if for_weight is not None:
                self._add_product(for_weight, logits.t(), rows)
            if wanted[2]:
                for_bias += logits.sum(0, dtype=torch.float32)
            del logits
        whole_x = torch.cat(for_x).float() if for_x else None
        if self.group and whole_x is not None:
            dist.all_reduce(whole_x, group=self.group)
        if padding and for_weight is not None:
            for_weight = for_weight[:size]
        return loss, [whole_x, for_weight, for_bias[:size] if wanted[2] else None]

    def _add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if a.dtype == total.dtype and self.product is library_product:
            total.addmm_(a, b)
            return
        # In pieces, or the product would be a second gradient of the largest weight.
        rows = max(1, self.chunk_elements // 16 // b.shape[1])
        for part, own in zip(total.split(rows), a.split(rows), strict=True):  # type: ignore[no-untyped-call]
            part += self.product(own, b.t(), None)

    def _over_vocabulary(self, log_sums: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.stack([log_sums, chosen])
        everyone = [torch.empty_like(own) for _ in range(self.group.size())]
        dist.all_gather(everyone, own, self.group)
        stacked = torch.stack(everyone)
        return stacked[:, 0].logsumexp(0), stacked[:, 1].sum(0)


class _WithGradients(torch.autograd.Function):
    """The mean of a sum whose gradients are known. A loss scale applies to them in fp32."""

    @staticmethod
    def forward(
        context: Any, total: Tensor, count: Tensor, gradients: Any, tied: Any, *_: Any
    ) -> Tensor:
        context.count, context.gradients, context.tied = count, gradients, tied
        return total / count

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients, scale = context.gradients, None, scale / context.count
        for_x, for_weight, for_bias = (None if g is None else g.mul_(scale) for g in gradients)
        if context.tied is not None and for_weight is not None:
            context.tied.append(for_weight)
            for_weight = None
        return None, None, None, None, for_x, for_weight, for_bias


class _TiedLookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, tokens: Tensor, padding: Any, tied: Any) -> Tensor:
        context.tokens, context.padding, context.tied = tokens.flatten(), padding, tied
        context.shape = table.shape
        return functional.embedding(tokens, table)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tokens, rows = context.tokens, gradient.flatten(0, -2).float()
        total = context.tied.pop() if context.tied else rows.new_zeros(context.shape)
        if context.padding is not None:
            rows = rows * (tokens != context.padding)[:, None]
        if total.is_cuda:  # each device's deterministic way
            return total.index_put_((tokens,), rows, accumulate=True), None, None, None
        return total.index_add_(0, tokens, rows), None, None, None
