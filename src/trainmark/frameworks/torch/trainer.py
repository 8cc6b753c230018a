"""Training any PyTorch module."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainmark.frameworks.torch.blocks import wrap_forward
from trainmark.frameworks.torch.cuda import EventClock, Uploader
from trainmark.frameworks.torch.optimizer import ARRAYS, uses_fused_kernel
from trainmark.frameworks.torch.strategy import choose_strategy
from trainmark.models.graph import Layer
from trainmark.timing.clocks import Clock, HostClock
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import weight_name
from trainmark.training.trainer import State, Trainer, make_updater

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

Loss = Callable[[Any, Any], Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def memory_format(config: TrainConfig) -> torch.memory_format:
    return torch.channels_last if config.layout == "channels_last" else torch.contiguous_format


def autocast(config: TrainConfig) -> contextlib.AbstractContextManager[Any]:
    if config.precision not in HALF_TYPES:
        return contextlib.nullcontext()
    return torch.autocast("cuda" if config.device == "gpu" else "cpu", HALF_TYPES[config.precision])


class TorchTrainer(Trainer):
    _blocks: Sequence[nn.Module] = ()  # the repeated ones

    def __init__(
        self,
        config: TrainConfig,
        communicator: Communicator,
        module: nn.Module,
        loss: Loss = cross_entropy,
    ) -> None:
        super().__init__(config)
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        self.layout = memory_format(config)
        self.module, self._loss, self._communicator = module, loss, communicator
        self._shift = torch.tensor(self.pixel_shift, device=self.device).view(-1, 1, 1)
        self._uploader = Uploader() if self.on_gpu else None
        self._generator = torch.default_generator
        if self.on_gpu:
            self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
            self._configure_gpu()
        self._strategy = choose_strategy(config, communicator, self.new_clock())
        self._place_module()
        module.train(self.spec.trains)
        # Ranks that split one batch's layers must drop out the same features.
        self._generator.manual_seed(self.spec.seed + communicator.rank // self.spec.tensor_parallel)
        is_norm = self._arrange_weights()
        self._trained = self._strategy.wrap(module)
        self.updater = make_updater(self._strategy.arrays(ARRAYS), config, is_norm)
        parameters = {self.variable_name(n): weight for n, weight in module.named_parameters()}
        self.variables = self._collect_variables(parameters)
        self._strategy.attach(parameters, self.variables, self.updater)
        self.communication = self._strategy.waits
        if config.spec.trains:
            self.settings["fused_optimizer"] = uses_fused_kernel(config)
        self._loss_and_logits: Callable[..., tuple[Tensor, Any]] = self._compute_loss
        self._logits: Callable[..., Any] = self._compute_logits
        self._replays = False
        self._prepare_blocks()
        if config.compile and not self._compiles_by_block():
            self._compile()

    def _place_module(self) -> None:
        self.module.to(self.device)

    def variable_name(self, parameter: str) -> str:
        return parameter

    def _compiles_by_block(self) -> bool:
        return self._strategy.splits_weights

    def _prepare_blocks(self) -> None:
        recomputation = self.spec.activation_checkpointing
        compiles = self.config.compile and self._compiles_by_block()
        for block in self._blocks if compiles or recomputation != "none" else ():
            wrap_forward(block, recomputation, compiles)

    def parameter_counts(self) -> tuple[int, int]:
        """Of the whole model: all of them, and those that are trained."""
        weights = list(self.module.parameters())
        return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)

    def _configure_gpu(self) -> None:
        spec, backends = self.spec, torch.backends
        allow_tf32 = self.settings["allow_tf32"] = self.config.precision == "tf32"
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allow_tf32
        if spec.preset == "tuned":
            backends.cudnn.benchmark = self.settings["cudnn_benchmark"] = True

    def _arrange_weights(self) -> dict[str, bool]:
        """Set layouts and types, and say of each trainable weight whether it is a norm's."""
        is_norm = {}
        layout = torch.contiguous_format if self._strategy.splits_weights else self.layout
        for name, weight in self.module.named_parameters():
            owner = self.module.get_submodule(name.rpartition(".")[0])
            norm = "Norm" in type(owner).__name__
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=layout)
            if self.spec.fp16_variables and not norm:
                weight.data = weight.data.half()
            if weight.requires_grad:
                is_norm[self.variable_name(name)] = norm
        return is_norm

    def _collect_variables(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        variables = {name: self._strategy.own_part(weight) for name, weight in parameters.items()}
        saved = self.module.state_dict().keys()
        variables |= {name: each for name, each in self.module.named_buffers() if name in saved}
        for key, fill in (
            self.updater.initial_optimizer_state().items()
            if self._strategy.holds_optimizer_state
            else ()
        ):
            variables[key] = torch.full_like(variables[weight_name(key)], fill, dtype=torch.float32)
        for key, value in self.updater.initial_counters().items():
            variables[key] = torch.tensor(value, dtype=torch.float32, device=self.device)
        return variables

    def _compile(self) -> None:
        # A replay writes over its last gradients, which accumulation and DDP hold on to.
        holds = self.spec.accumulate > 1 or self._trained is not self.module
        self._replays = self.on_gpu and self.spec.preset == "tuned" and not holds
        mode = "reduce-overhead" if self._replays else None
        self._loss_and_logits = torch.compile(self._compute_loss, mode=mode, dynamic=False)
        self._logits = torch.compile(self._compute_logits, mode=mode, dynamic=False)
        self.settings["cuda_graphs"] = self._replays
        if self._replays:
            self.compile_steps = 3  # compile, record, first replay

    def call(self, module: nn.Module, inputs: Any) -> Any:
        return module(inputs)

    def logits_of(self, output: Any) -> Any:
        return output

    def _compute_logits(self, inputs: Any) -> Any:
        with autocast(self.config):
            return self.call(self.module, inputs)

    def _compute_loss(self, inputs: Any, labels: Any) -> tuple[Tensor, Any]:
        with autocast(self.config):
            output = self.call(self._trained, inputs)
            logits = self.logits_of(output).detach() if self.spec.train_accuracy else None
            return self._loss(output, labels), logits

    def place_inputs(self, inputs: NDArray[Any]) -> Any:
        tensor = self.place_labels(inputs)
        if tensor.dtype != torch.uint8:
            return tensor
        images = tensor.permute(0, 3, 1, 2).to(torch.float32, memory_format=self.layout)
        return images.mul_(self.pixel_scale).sub_(self._shift)

    def place_labels(self, labels: NDArray[Any]) -> Any:
        return self._uploader.upload(labels) if self._uploader else torch.from_numpy(labels)

    def allocate_images(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return self._uploader.allocate(shape) if self._uploader else np.empty(shape, np.uint8)

    def _begin(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]

    def train(self, inputs: Any, labels: Any, lr: float | None) -> tuple[Tensor, Any]:
        self._begin(training=True)
        with self._strategy.accumulating() if lr is None else contextlib.nullcontext():
            loss, logits = self._loss_and_logits(inputs, labels)
            self.updater.objective(self.variables, loss).backward()
        if lr is not None:
            self._strategy.update(lr)
        # The next replay writes over its outputs.
        return loss.detach().clone() if self._replays else loss.detach(), logits

    def forward(self, inputs: Any) -> Any:
        self._begin(training=False)
        with torch.no_grad():
            return self.logits_of(self._logits(inputs))

    def count_correct_later(
        self, logits: Tensor, labels: Tensor, on_host: Any
    ) -> Callable[[], NDArray[Any]]:
        # On the device, where whole logits need not be kept or copied.
        rank = logits.shape[-1] - (logits < logits.gather(-1, labels[..., None])).sum(-1)
        correct = torch.stack([(rank <= 1).sum(), (rank <= 5).sum()])
        return lambda: correct.cpu().numpy()

    def sum_of_squares(self, weight: Tensor) -> Any:
        flat = weight.detach().flatten()
        return self.updater.xp.sum(flat @ flat)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def new_clock(self) -> Clock:
        return EventClock() if self.on_gpu else HostClock()

    def read(self, arrays: Sequence[Tensor]) -> NDArray[Any]:
        return torch.stack(list(arrays)).detach().float().cpu().numpy()

    def export(self, key: str) -> NDArray[Any]:
        tensor = self._strategy.gather(key).detach()
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        copy: Tensor = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.numpy()

    def assign(self, key: str, value: NDArray[Any]) -> None:
        self.variables[key].detach().copy_(self._strategy.scatter(key, torch.from_numpy(value)))

    def _random_key(self, rank: int) -> str:
        return f"random/torch.{self.device.type}.{rank}"

    def state(self) -> State:
        has_a_part = self._communicator.rank == 0 or self._strategy.splits_weights
        state = (super().state() if has_a_part else {}) | self._strategy.extra_state()
        return state | self._random_state()

    def _random_state(self) -> State:
        generators = self._communicator.exchange(
            self._generator.get_state().numpy().tobytes().hex()
        )
        return {
            self._random_key(rank): np.frombuffer(bytes.fromhex(text), np.uint8)
            for rank, text in enumerate(generators[:: self.spec.tensor_parallel])
        }

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._strategy.load(state)
        if (key := self._random_key(self._communicator.rank // self.spec.tensor_parallel)) in state:
            self._generator.set_state(torch.tensor(state[key]))

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        return self._strategy.evaluating()

    def finish(self) -> None:
        self._strategy.finish()

    def layer_outputs(self, inputs: Tensor) -> list[NDArray[Any]]:
        outputs = []

        def observe(layer: Layer, value: Tensor) -> None:
            outputs.append(self.read([value.movedim(1, -1) if value.ndim == 4 else value])[0])

        with torch.no_grad(), autocast(self.config):
            self.module.train()(inputs, observe)
        return outputs

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(str(path))
