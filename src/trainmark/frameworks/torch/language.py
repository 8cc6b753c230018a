"""Training a language model: built block by block, and with its loss computed in chunks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainmark.frameworks.torch import blocks, products
from trainmark.frameworks.torch.chunked_loss import ChunkedLoss
from trainmark.frameworks.torch.trainer import HALF_TYPES, TorchTrainer, autocast
from trainmark.machine import linux
from trainmark.machine.limits import usable_memory
from trainmark.models.graph import TokenWork
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import OPTIMIZERS, weight_name
from trainmark.training.trainer import IGNORED_LABEL, State


class LanguageModel(nn.Module, ABC):
    """Its weights start on the meta device. Given labels it returns its loss, or else logits."""

    loss: ChunkedLoss

    @abstractmethod
    def blocks(self) -> list[nn.Module]: ...

    @abstractmethod
    def vocabulary_layers(self) -> tuple[nn.Module, nn.Module]:
        """The input embedding and the head."""

    @abstractmethod
    def initialize(self, part: nn.Module, device: torch.device) -> None:
        """Give a block its weights, or the model those outside its blocks. The seed fixes them."""

    @abstractmethod
    def tensor_parallel_styles(self, ranks: int) -> dict[str, str]:
        """By path within a block, as `distributed/tensor_parallel.py` names them."""

    @abstractmethod
    def token_work(self, trainer: "LanguageTrainer") -> TokenWork:
        """Called once on every rank, before the first step."""

    def variable_name(self, parameter: str) -> str:
        return parameter

    def counted_labels(self, labels: Tensor) -> Tensor:
        """Of a batch's labels, those that its task predicts."""
        return labels

    def loss_after_head(self, hidden: Tensor, labels: Tensor) -> Tensor:
        head: Any = self.vocabulary_layers()[1]
        weight, bias = (
            each.to_local() if self.loss.group and each is not None else each
            for each in (head.weight, head.bias)
        )
        return self.loss(hidden, weight, bias, labels)


class LanguageTrainer(TorchTrainer):
    module: LanguageModel

    def __init__(
        self, config: TrainConfig, communicator: Communicator, module: LanguageModel
    ) -> None:
        self._blocks = module.blocks()
        blocks.require_blocks(self._blocks, config)
        product = products.choose_product(config)
        dtype = HALF_TYPES.get(config.precision, torch.float32)
        module.loss = ChunkedLoss.for_config(config, dtype, product)
        _check_host_memory(module, config)
        # Arrays as wide as the vocabulary would leave holes in the heap, of a fifth of its size.
        linux.map_allocations_from(2**27)
        super().__init__(config, communicator, module)
        self.saves_shards = self._strategy.splits_weights
        embedding, head = module.vocabulary_layers()
        is_tied = type(embedding) is nn.Embedding and embedding.weight is head.weight
        if is_tied and self._blocks and config.spec.tensor_parallel == 1:
            embedding.forward = functools.partial(module.loss.look_up, embedding)
        if product is not products.library_product:
            products.use_in_linear_layers(module, product)
            self.settings["onednn_linear"] = True

    def _place_module(self) -> None:
        """Each block is sharded as soon as it has weights, so no rank holds the whole model."""
        module, ranks = self.module, self.spec.tensor_parallel
        styles = module.tensor_parallel_styles(ranks) if ranks > 1 else {}
        module.initialize(module, self.device)
        if self.spec.lora:
            module.requires_grad_(False)
        for index, block in enumerate(self._blocks):
            self._generator.manual_seed(self.spec.seed * len(self._blocks) + index)
            module.initialize(block, self.device)
            blocks.adapt(block, self.config)
            self._strategy.shard(block, styles)
        module.to(self.device)

    def variable_name(self, parameter: str) -> str:
        return self.module.variable_name(parameter)

    def _prepare_blocks(self) -> None:
        self.token_work = self.module.token_work(self)
        super()._prepare_blocks()

    def _compiles_by_block(self) -> bool:
        return bool(self._blocks)

    def _compute_loss(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        if self.spec.train_accuracy:  # which needs whole logits
            return super()._compute_loss(inputs, labels)
        with autocast(self.config):
            return self._trained(inputs, labels), None

    def _distributed_variables(self) -> dict[str, Tensor]:
        strategy: Any = self._strategy
        return {key: strategy.distributed(key) for key in self._sharded_keys()}

    def _sharded_keys(self) -> list[str]:
        return [key for key in self.variables if weight_name(key) in self._strategy.parameters]

    def state(self) -> State:
        if not self.saves_shards:
            return super().state()
        whole = self.variables.keys() - self._sharded_keys()
        return {key: self.export(key) for key in whole} | self._random_state()

    def shard_writer(self) -> Callable[[Path], None]:
        from trainmark.frameworks.torch.distributed import checkpoint

        copies, rank = self.spec.checkpoint_mode == "background", self._communicator.rank
        own = {
            key: variable.to("cpu", copy=True) if copies else variable
            for key, variable in self._distributed_variables().items()
            if checkpoint.is_first_copy(variable, rank)
        }
        return functools.partial(checkpoint.save, own)

    def load_shards(self, folder: Path) -> None:
        from trainmark.frameworks.torch.distributed import checkpoint

        checkpoint.load(self._distributed_variables(), folder)

    def layer_outputs(self, inputs: Tensor) -> list[NDArray[Any]]:
        outputs: list[NDArray[Any]] = []
        module: Any = self.module.train()
        with torch.no_grad(), autocast(self.config):
            module.layer_outputs(inputs, lambda value: outputs.append(self.read([value])[0]))
        return outputs

    def mean_loss(self, inputs: Tensor, labels: Tensor) -> Any:
        self._begin(training=False)
        with torch.no_grad(), autocast(self.config):
            return self.module(inputs, labels)

    def summed_loss(self, tokens: NDArray[Any], labels: NDArray[Any]) -> tuple[float, int]:
        inputs, targets = self.place_batch(tokens, labels)
        mean = float(self.mean_loss(inputs, targets))  # other ranks need this one to take part
        count = int((self.module.counted_labels(targets) != IGNORED_LABEL).sum())
        return mean * count if count else 0.0, count


def _check_host_memory(module: nn.Module, config: TrainConfig) -> None:
    """Or the kernel would kill some process, after minutes of drawing weights."""
    spec, plan = config.spec, config.plan
    if config.device != "cpu" or config.is_traced:
        return
    is_trained = spec.trains and not spec.lora
    copies = 2 + len(OPTIMIZERS[config.optimizer].optimizer_state) if is_trained else 1
    slices = {"sharded": plan.worker_count, "hybrid_sharded": plan.devices * plan.local_size}
    share = plan.devices / slices.get(spec.strategy, spec.tensor_parallel)
    needed = 4 * copies * share * sum(weight.numel() for weight in module.parameters())
    if needed > (memory := usable_memory()):
        raise MemoryError(
            f"{spec.model} needs {needed / 2**30:,.0f} GiB before any activations, and this host "
            f"has {memory / 2**30:,.0f} GiB. --layers and --lora need less; `trainmark plan` "
            "shows what fits."
        )
