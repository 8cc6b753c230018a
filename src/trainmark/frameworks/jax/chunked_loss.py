"""Cross-entropy after a linear head, for a few tokens at a time, so whole logits never exist."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from trainmark.frameworks.jax.operators import Array, linear
from trainmark.training.trainer import CHUNK_ELEMENTS, IGNORED_LABEL, MIN_TOKENS

Head = Mapping[str, Array]  # its weight, and any bias


def summed_loss(hidden: Array, head: Head, labels: Array, device: str) -> Array:
    """Over the labels that are not ignored."""
    most = max(MIN_TOKENS, CHUNK_ELEMENTS[device] // len(head["weight"]))
    count = math.ceil(labels.size / most)
    padding = (0, -labels.size % count)
    rows = jnp.pad(hidden.reshape(labels.size, -1), [padding, (0, 0)])
    labels = jnp.pad(labels.ravel(), padding, constant_values=IGNORED_LABEL)
    return _over_chunks(rows.reshape(count, -1, rows.shape[1]), head, labels.reshape(count, -1))


def _of_chunk(rows: Array, head: Head, labels: Array) -> Array:
    logits = linear(rows, **head).astype(jnp.float32)
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    losses = jax.nn.logsumexp(logits, 1) - jnp.where(is_label, logits, 0).sum(1)
    return jnp.where(labels == IGNORED_LABEL, 0, losses).sum()


@jax.custom_vjp
def _over_chunks(rows: Array, head: Head, labels: Array) -> Array:
    return jax.lax.map(lambda own: _of_chunk(own[0], head, own[1]), (rows, labels)).sum()


def _with_gradients(rows: Array, head: Head, labels: Array) -> tuple[Array, Array]:
    """Each chunk's logits serve the loss and its gradients, so nothing is computed twice."""
    narrow = jax.tree.map(lambda weight: weight.astype(rows.dtype), head)

    def add_chunk(for_head: Head, own: tuple[Array, Array]) -> tuple[Head, Array]:
        loss, (for_rows, more) = jax.value_and_grad(_of_chunk, (0, 1))(own[0], narrow, own[1])
        return jax.tree.map(jnp.add, for_head, more), (loss, for_rows)

    zeros = jax.tree.map(functools.partial(jnp.zeros_like, dtype=jnp.float32), head)
    for_head, (losses, for_rows) = jax.lax.scan(add_chunk, zeros, (rows, labels))
    return losses.sum(), ((for_rows, for_head), (rows, head))


def _scaled(saved: Array, scale: Array) -> tuple[Array, Head, None]:
    """A loss scale applies in fp32."""
    for_rows, for_head = jax.tree.map(lambda g, x: (g * scale).astype(x.dtype), *saved)
    return for_rows, for_head, None


_over_chunks.defvjp(_with_gradients, _scaled)
