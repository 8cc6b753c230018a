"""Vision transformers and GPT-2, both without dropout."""

from trainmark.models.builder import Node

STD = 0.02


def vit(x: Node, classes: int, width: int, heads: int) -> Node:
    x = x.conv(width, 16, 16, "valid").as_tokens().class_token().positions()
    return _encoder(x, heads, "gelu", 1e-6, causal=False).first_token().dense(classes, std=STD)


def gpt2(x: Node, vocabulary: int, depth: int) -> Node:
    embedding = x.embedding(vocabulary, 768)
    x = embedding.positions(1024)
    return _encoder(x, 12, "gelu_tanh", 1e-5, causal=True, depth=depth).tied_dense(embedding)


def _encoder(
    x: Node, heads: int, activation: str, epsilon: float, causal: bool, depth: int = 12
) -> Node:
    width = x.channels

    def block(x: Node) -> Node:
        y = x.layer_norm(epsilon=epsilon).attention(heads, causal=causal, std=STD)
        x = x + y.dense(width, std=STD)
        y = x.layer_norm(epsilon=epsilon).dense(4 * width, std=STD).activation(activation)
        return x + y.dense(width, std=STD)

    return x.repeat(depth, block).layer_norm(epsilon=epsilon)
