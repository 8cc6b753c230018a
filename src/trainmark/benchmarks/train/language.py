"""Fitting a language model, the user's own too, and its text to each other."""

import math
from typing import TYPE_CHECKING, Any

from trainmark.core.errors import UsageError
from trainmark.data import Dataset
from trainmark.data.text.corpus import TextDataset
from trainmark.models.registry import DATASETS, InputShape
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_models import UserModel

GPU_BATCH = 8  # of a transformers model that was returned alone


def vocabulary_for(own: int, spec: TrainSpec, data: Dataset | None) -> int:
    if not isinstance(data, TextDataset):
        return spec.classes or own
    if spec.classes and spec.classes < data.classes:
        raise UsageError(f"--classes {spec.classes} is too few for {data.classes:,} tokens.")
    return spec.classes or data.vocabulary_for(own)


def adopt_transformers_model(
    model: "UserModel", spec: TrainSpec, plan: Plan, data: Dataset | None, sizes: dict[str, Any]
) -> InputShape | None:
    """Size a causal language model for the run, and give it a batch if it came alone.

    `sizes` are the arguments that its function had.
    """
    from trainmark.frameworks.torch import user_language

    module: Any = model.module
    if not user_language.is_causal_transformers_model(module):
        return None
    if data and data.channels:
        raise UsageError(f"{spec.model} reads tokens, but {spec.data} holds images.")
    own = module.get_input_embeddings().num_embeddings
    vocabulary = vocabulary_for(own, spec, data)
    if vocabulary > own or (vocabulary < own and model.batch is None):
        module.resize_token_embeddings(vocabulary, mean_resizing=False)
    if model.batch is not None:
        return None
    context = getattr(module.config, "max_position_embeddings", None) or 2**31
    length = spec.sequence_length or sizes.get("sequence_length")
    length = length or 2 ** int(math.log2(min(DATASETS["text"].size, context)))
    if length > context and not getattr(module.config, "rope_parameters", None):
        raise UsageError(f"{spec.model} has {context:,} positions. Lower --sequence-length.")
    size = spec.batch_size or (GPU_BATCH if plan.device == "gpu" else 1)
    user_language.give_example_batch(model, size, length)
    return InputShape(length, None, vocabulary, None)


def shape_of_own_batch(
    model: "UserModel", spec: TrainSpec, data: Dataset | None, passed: frozenset[str]
) -> InputShape | None:
    """After the trial passes: a language model's, or None for any other module."""
    tokens = model.tokens
    length = tokens.length if tokens else None
    if spec.sequence_length not in (None, length) and "sequence_length" not in passed:
        raise UsageError(
            f"--sequence-length has no effect on {spec.model}: its function has no "
            "`sequence_length` parameter."
        )
    if data and not tokens:
        raise UsageError(
            f"{spec.model} cannot read text. A language model puts one sequence of token ids "
            "into an nn.Embedding, and has logits or a cross-entropy over that vocabulary."
        )
    if data and tokens and tokens.vocabulary < data.classes:
        raise UsageError(
            f"{spec.model} has a vocabulary of {tokens.vocabulary:,} tokens, and the data needs "
            f"{data.classes:,}. Give its function a `classes` parameter, which receives that."
        )
    return InputShape(tokens.length, None, tokens.vocabulary, None) if tokens else None


def count_example_tokens(
    model: "UserModel", config: TrainConfig, communicator: Communicator
) -> int | None:
    """In a language model's example batches on all ranks, without padding."""
    if not model.tokens:
        return None
    batch = model.resized_batch(config.batch_size, communicator.rank)
    if not (count := sum(communicator.exchange(model.tokens.count(batch)))):
        raise UsageError(f"The example batch of {config.spec.model} holds nothing but padding.")
    return int(count)


def refuse_accuracy_options(spec: TrainSpec) -> None:
    for flag in ("--target-accuracy", "--mlperf-log"):
        if getattr(spec, flag[2:].replace("-", "_")):
            raise UsageError(
                f"{flag} is for image classifiers, and {spec.model} reads tokens. --eval-every "
                "gives a language model's held-out loss and perplexity."
            )
