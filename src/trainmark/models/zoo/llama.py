"""The Llama family, with SmolLM2 and Qwen3: RMSNorm, RoPE, grouped-query attention and SwiGLU."""

from typing import NamedTuple

from trainmark.models.builder import Node

STD = 0.02


class LlamaShape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    rope_base: float
    tied: bool
    rope_factor: float | None = None  # Llama 3 stretches the slow rotations by this
    qk_norm: bool = False
    epsilon: float = 1e-5


def llama(x: Node, vocabulary: int, shape: LlamaShape, depth: int) -> Node:
    head_size, epsilon = shape.head_size, shape.epsilon
    scaling = (shape.rope_factor, 1, 4, 8192) if shape.rope_factor else None

    def linear(x: Node, units: int) -> Node:
        return x.dense(units, bias=False, std=STD)

    def rotated_heads(x: Node, count: int) -> Node:
        x = linear(x, count * head_size)
        if shape.qk_norm:
            x = x.rms_norm(epsilon=epsilon, head_size=head_size)
        return x.rope(head_size, shape.rope_base, scaling)

    def block(x: Node) -> Node:
        y = x.rms_norm(epsilon=epsilon)
        query, key = rotated_heads(y, shape.heads), rotated_heads(y, shape.kv_heads)
        value = linear(y, shape.kv_heads * head_size)
        x = x + linear(query.grouped_attention(key, value, head_size), shape.width)
        y = x.rms_norm(epsilon=epsilon)
        gated = linear(y, shape.ffn).activation("silu") * linear(y, shape.ffn)
        return x + linear(gated, shape.width)

    embedding = x.embedding(vocabulary, shape.width)
    x = embedding.repeat(depth, block).rms_norm(epsilon=epsilon)
    return x.tied_dense(embedding) if shape.tied else linear(x, vocabulary)
