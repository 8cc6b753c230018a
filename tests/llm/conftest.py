import json

import pytest

_DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 301}
_DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_ENCODER = {key: _DECODER[key] for key in list(_DECODER)[:5]}
_HALVES = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
_BOTH = {f"{part}_{key}": _HALVES[key] for part in ("encoder", "decoder") for key in _HALVES}

CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "gemma2": _DECODER,
    "qwen3_moe": _DECODER
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": _DECODER | {"num_local_experts": 4, "output_router_logits": True},
    "bert": _ENCODER,
    "roberta": _ENCODER | {"max_position_embeddings": 514},
    "albert": _ENCODER | {"embedding_size": 16},
    "t5": {
        "d_model": 64,
        "d_ff": 128,
        "d_kv": 16,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": 301,
    },
    "bart": _BOTH | {"d_model": 64, "vocab_size": 301},
    "whisper": _BOTH | {"d_model": 64, "max_source_positions": 20, "max_target_positions": 8},
    "vit": _ENCODER | {"image_size": 32},
}


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """By transformers' model type, the --model of a small one."""
    folder = tmp_path_factory.mktemp("configs")
    for kind, fields in CONFIGS.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(fields | {"model_type": kind}))
    return {kind: f"hf:{folder / kind}" for kind in CONFIGS}
