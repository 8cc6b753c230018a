"""transformers models: language models on the meta device, and the others with an example batch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch import blocks
from trainmark.frameworks.torch.language import LanguageModel, LanguageTrainer
from trainmark.frameworks.torch.user_models import UserModel, from_function
from trainmark.models import TorchModel
from trainmark.models.graph import TokenWork
from trainmark.models.hub import HubModel
from trainmark.models.registry import InputShape
from trainmark.spec.train import TrainSpec
from trainmark.training.config import TrainConfig
from trainmark.training.trainer import IGNORED_LABEL

MASK_PERIOD = 7  # a masked model predicts every seventh token, which is about BERT's 15%
AUDIO_SAMPLES = 160_000  # 10 s at 16 kHz
TRANSCRIPT_TOKENS = 64
_TRIAL_TOKENS = 8
_STYLES = ("colwise", "rowwise", "replicated_with_grad_allreduce")


class HubLanguageModel(LanguageModel):
    def __init__(self, hub: HubModel, config: TrainConfig) -> None:
        super().__init__()
        self._hub, self._seed, self.is_chunked = hub, config.spec.seed, False
        _add_autocast_for_experts()
        # Only the weights go to the meta device: some buffers get their values nowhere else.
        with nn.modules.module.register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
            self.model = hub.build()
        self._blocks = blocks.with_own_weights(self.model, blocks.repeated_blocks(self.model))

    def blocks(self) -> list[nn.Module]:
        return self._blocks

    def vocabulary_layers(self) -> tuple[nn.Module, nn.Module]:
        return self.model.get_input_embeddings(), self.model.get_output_embeddings()

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Any:
        arguments, labels = self._arguments(tokens, labels)
        if labels is None:
            return self.model(**arguments).logits
        if self.is_chunked:
            with _computing(self.vocabulary_layers()[1], lambda hidden: hidden):
                hidden = self.model(**arguments).logits
            return self.loss_after_head(hidden, labels)
        output = self.model(**arguments)
        loss = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), labels.flatten())
        if (balance := output.get("aux_loss")) is None or not self.training:
            return loss
        return loss + self._hub.text_config.router_aux_loss_coef * balance

    def counted_labels(self, labels: Tensor) -> Any:
        return self._arguments(labels, labels)[1]

    def _arguments(self, tokens: Tensor, labels: Tensor | None) -> tuple[Any, Tensor | None]:
        """Every task trains on a batch of tokens and their successors."""
        if self._hub.task == "causal":
            return {"input_ids": tokens, "use_cache": False}, labels
        if self._hub.task == "sequence_to_sequence":
            first, second = tokens.chunk(2, dim=1)
            arguments = {"input_ids": first, "decoder_input_ids": second, "use_cache": False}
            return arguments, None if labels is None else labels.chunk(2, dim=1)[1]
        if labels is None:
            return {"input_ids": tokens}, None
        is_masked = torch.arange(labels.shape[1], device=labels.device) % MASK_PERIOD == 0
        # With random weights any token can stand for the mask.
        masked = labels.clamp(min=0).masked_fill(is_masked, self._hub.text_config.vocab_size - 1)
        return {"input_ids": masked}, labels.where(is_masked, IGNORED_LABEL)

    @torch.no_grad()
    def initialize(self, part: nn.Module, device: torch.device) -> None:
        if part is self:
            torch.manual_seed(self._seed + 2**31)
        modules = list(self._modules_of(part, self.model))
        made: dict[nn.Parameter, nn.Parameter] = {}
        for module, _ in modules:
            for role, old in list(module.named_parameters(recurse=False)):
                if old.is_meta and old not in made:
                    made[old] = nn.Parameter(torch.full_like(old, math.nan, device=device))
                    made[old].requires_grad_(old.requires_grad)
                module.register_parameter(role, made.get(old, old))
            if not any(module.children()) and hasattr(module, "reset_parameters"):
                module.reset_parameters()
        for module, owner in modules:
            owner._init_weights(module)

    def _modules_of(self, part: nn.Module, owner: Any) -> Iterator[tuple[Any, Any]]:
        """Children first, each with the model that knows how it starts. Blocks are left out."""

        def walk(module: nn.Module, owner: Any, inside: bool) -> Iterator[tuple[Any, Any]]:
            owner = module if hasattr(module, "_init_weights") else owner
            for child in module.children():
                if child is part or child not in self._blocks:
                    yield from walk(child, owner, inside or child is part)
            if inside:
                yield module, owner

        return walk(self.model, owner, part is self)

    def tensor_parallel_styles(self, ranks: int) -> dict[str, str]:
        config, name = self._hub.text_config, f"hf:{self._hub.name}"
        plan = getattr(config, "base_model_tp_plan", None) or {}
        styles = {path.partition("*.")[2]: style for path, style in plan.items() if "*." in path}
        if not (self._blocks and styles and {*styles.values()} <= {*_STYLES}):
            raise UsageError(
                f"--tensor-parallel needs a dense model with a plain tensor-parallel plan in "
                f"transformers, as Llama, Qwen and Mistral have. {name} has none."
            )
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % ranks:
            raise UsageError(f"--tensor-parallel {ranks} must divide the {heads} heads of {name}.")
        parents = {path.rpartition(".")[0] for path, style in styles.items() if style == "colwise"}
        return styles | dict.fromkeys(parents - {""}, "shared_input")

    def token_work(self, trainer: LanguageTrainer) -> TokenWork:
        """From a trial pass, which shows the shared layers and those that a token skips."""
        totals, head, seen = [0.0, 0.0], self.vocabulary_layers()[1], list[Tensor]()
        routed = getattr(self._hub.text_config, "num_experts_per_tok", 1)

        def count(module: nn.Module, inputs: Any) -> None:
            x = inputs[0] if inputs and isinstance(inputs[0], Tensor) else None
            share = 1.0 if x is None else min(1.0, x.shape[:-1].numel() / _TRIAL_TOKENS)
            of_children = {weight for child in module.children() for weight in child.parameters()}
            for weight in {*module.parameters(recurse=False)} - of_children:
                is_stack = type(module).__name__.endswith("Experts")
                size = weight.numel() * (routed / len(weight) if is_stack else share)
                totals[0] += size
                totals[1] += size * weight.requires_grad

        def zero_logits(hidden: Tensor) -> Tensor:
            seen.append(hidden.new_zeros(*hidden.shape[:-1], len(head.get_parameter("weight"))))
            return seen[-1]

        def note_output(module: nn.Module, inputs: Any, output: Any) -> None:
            # Some models scale or cap their logits, and some add a loss that balances experts.
            self.is_chunked = output.logits is seen[-1] and output.get("aux_loss") is None

        tokens = torch.ones(1, _TRIAL_TOKENS, dtype=torch.long, device=trainer.device)
        with contextlib.ExitStack() as hooks, trainer.evaluating():
            for module in self.model.modules():
                if not isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_pre_hook(count))
            hooks.enter_context(_computing(head, zero_logits))
            hooks.enter_context(self.model.register_forward_hook(note_output))
            trainer.mean_loss(tokens, tokens)
        if not self.is_chunked and self.loss.group:
            raise UsageError(f"hf:{self._hub.name} changes its logits, so they cannot be split.")
        trainer.settings["chunked_loss"] = self.is_chunked
        return TokenWork(totals[0], totals[1], self._hub.attention_flops)


@functools.cache
def _add_autocast_for_experts() -> None:
    """Autocast has no rule for grouped products, so experts would compute in fp32."""
    if not (plain := getattr(nn.functional, "grouped_mm", None)):
        return

    def mixed(a: Tensor, b: Tensor, **options: Any) -> Any:
        if torch.is_autocast_enabled(device := a.device.type):
            a, b = (each.to(torch.get_autocast_dtype(device)) for each in (a, b))
        return plain(a, b, **options)

    nn.functional.grouped_mm = mixed  # type: ignore[assignment]


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


@contextlib.contextmanager
def _computing(head: Any, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    own, head.forward = head.forward, stand_in
    try:
        yield
    finally:
        head.forward = own


def speech_or_image_model(hub: HubModel, spec: TrainSpec, examples: InputShape) -> UserModel:
    config, count = hub.config, spec.batch_size or 1
    if hub.task == "image_classification":
        config.num_labels, config.num_channels = examples.classes, examples.channels
        if spec.image_size and hasattr(config, "image_size"):
            config.image_size = spec.image_size
        return from_function(hub.build(), spec.model, None)
    module = hub.build()
    if module.main_input_name == "input_values" and not hasattr(config, "num_mel_bins"):
        inputs = {"input_values": torch.randn(count, AUDIO_SAMPLES)}
    elif config.model_type == "whisper":
        frames = 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(count, config.num_mel_bins, frames)}
    else:
        raise UsageError(
            f"trainmark does not know the audio features that {spec.model} takes. Build it and an "
            "example batch in a function, and use --model file.py:function."
        )
    if hub.task == "audio_classification":
        inputs["labels"] = torch.randint(config.num_labels, (count,))
    else:
        length = min(TRANSCRIPT_TOKENS, getattr(config, "max_target_positions", TRANSCRIPT_TOKENS))
        inputs["labels"] = torch.randint(1, config.vocab_size, (count, length))
    return from_function(TorchModel(module, inputs, batch_size=count), spec.model, count)
