"""`--model hf:NAME`: a transformers model, known by its config alone."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.core.errors import UsageError, import_optional

# Each task's class in transformers. A config that names no such class gets the first that fits.
TASKS = {
    "speech_to_text": "SpeechSeq2Seq",
    "sequence_to_sequence": "Seq2SeqLM",
    "masked": "MaskedLM",
    "causal": "CausalLM",
    "image_classification": "ImageClassification",
    "ctc": "CTC",
    "audio_classification": "AudioClassification",
}
_LANGUAGE_TASKS = ("causal", "masked", "sequence_to_sequence")
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")


@dataclass(frozen=True)
class HubModel:
    name: str
    config: Any  # transformers' own
    task: str
    architecture: str  # the name of its class
    has_own_head: bool  # as its file says. transformers ties every T5's until weights load
    length: int = 0  # of a language model's sequences

    @property
    def reads_tokens(self) -> bool:
        return self.task in _LANGUAGE_TASKS

    @property
    def text_config(self) -> Any:
        """A model that also reads images keeps its language model's in a part."""
        return getattr(self.config, "text_config", None) or self.config

    @property
    def context_length(self) -> int | None:
        count: int | None = getattr(self.text_config, "max_position_embeddings", None)
        # RoBERTa's kind numbers its positions from 2, after the padding's, as in 514 for 512.
        is_offset = count and count % 64 == 2 and self.text_config.pad_token_id == 1
        return count - 2 if count and is_offset else count

    @property
    def fingerprint(self) -> str:
        own = self.config.to_diff_dict() | {"transformers_version": None, "_name_or_path": None}
        text = json.dumps([self.task, self.has_own_head, own], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def with_length(self, length: int) -> "HubModel":
        changed = dataclasses.replace(self, length=length)
        has_table = not getattr(self.text_config, "rope_parameters", None)
        if self.task == "sequence_to_sequence":
            if length % 2:
                raise UsageError("The encoder and decoder share --sequence-length: make it even.")
            length //= 2
        if has_table and self.context_length and length > self.context_length:
            raise UsageError(
                f"hf:{self.name} has {self.context_length:,} positions. Lower --sequence-length."
            )
        return changed

    @property
    def attention_flops(self) -> float:
        """Forward, for each token of a sequence."""
        config = self.text_config
        heads = getattr(config, "num_attention_heads", None)
        if not heads:
            return 0.0
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        sizes = (getattr(config, name, None) or size for name in ("qk_head_dim", "v_head_dim"))
        layers: float = config.num_hidden_layers
        if self.task == "sequence_to_sequence":
            # Each of its three kinds of attention is over half of the tokens, for half of them.
            decoder = getattr(config, "num_decoder_layers", None) or config.decoder_layers
            layers = (layers + 2 * decoder) / 4
        elif kinds := getattr(config, "layer_types", None):
            layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
        return float(2 * layers * heads * sum(sizes) * self.length)

    def build(self) -> Any:
        """The PyTorch module, with random weights in fp32."""
        import transformers

        builder = getattr(transformers, f"AutoModelFor{TASKS[self.task]}")
        module = builder.from_config(self.config, trust_remote_code=False, dtype="float32")
        head = module.get_output_embeddings() if self.reads_tokens and self.has_own_head else None
        if head is not None and head.weight is module.get_input_embeddings().weight:
            head.weight = type(head.weight)(head.weight.detach().clone())
        return module


def load_hub_model(name: str, layers: int | None) -> HubModel:
    transformers = import_optional("transformers", "--model hf:")
    config, fields = _read_config(transformers, name)
    model = HubModel(name, config, *_task(name, config), fields.get("tie_word_embeddings") is False)
    for key in [key for key in vars(config) if key.endswith("layerdrop")]:
        setattr(config, key, 0.0)  # or steps would differ in their work, and ranks in their layers
    config.use_cache = False
    if layers:
        _cut(model, layers)
    return model


def _read_config(transformers: Any, name: str) -> tuple[Any, dict[str, Any]]:
    """And the fields of its file."""
    from huggingface_hub import errors

    folder = Path(name).expanduser()
    is_path = folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not (folder / "config.json").is_file():
        raise UsageError(f"hf:{name} must be a folder with a config.json, and is not.")
    try:
        if is_path:
            fields = json.loads((folder / "config.json").read_bytes())
        else:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("trust_remote_code")
        if fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers knows no model_type {fields.get('model_type')!r}")
        return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(dict(fields)), fields
    except Exception as error:  # each config class has errors of its own for bad fields
        cause = error.__cause__
        if isinstance(cause, errors.GatedRepoError):
            why = (
                f"it is gated. Accept its terms at https://huggingface.co/{name}, and set HF_TOKEN"
            )
        elif isinstance(cause, errors.RepositoryNotFoundError):
            why = "the Hub has no such model. For a private one, set HF_TOKEN"
        elif "trust_remote_code" in str(error):
            why = "it needs its authors' own code, which trainmark never runs. Use file.py:function"
        elif isinstance(error, OSError) and not is_path:
            why = (
                "the Hub did not give its config.json. The model may be missing or gated, or the "
                "network may be down. hf:FOLDER reads a local config.json"
            )
        else:
            why = " ".join(str(error).split())[:400].rstrip(".")
        raise UsageError(f"Cannot load hf:{name}: {why}.") from None


def _task(name: str, config: Any) -> tuple[str, str]:
    """And the class that trains on it."""
    import transformers

    classes = {}
    for task, suffix in TASKS.items():
        mapping = getattr(transformers, f"AutoModelFor{suffix}")._model_mapping
        if type(config) in mapping:
            found = mapping[type(config)]
            classes[task] = [c.__name__ for c in (found if isinstance(found, tuple) else [found])]
    if not classes:
        raise UsageError(
            f"hf:{name} is a {config.model_type} model, which is no language model, speech model "
            "or image classifier. Build it in a function, and use --model file.py:function."
        )
    named = [task for task, own in classes.items() if {*own} & {*(config.architectures or ())}]
    task = next(iter(named or classes))
    return task, classes[task][0]


def _cut(model: HubModel, layers: int) -> None:
    config = model.text_config
    depths = {key: value for key in _DEPTHS if isinstance(value := getattr(config, key, None), int)}
    if not depths:
        raise UsageError(f"hf:{model.name} has no one count of layers for --layers to cut.")
    if layers > (depth := max(depths.values())):
        raise UsageError(f"hf:{model.name} has {depth} layers, and --layers can only cut.")
    for key, value in list(vars(config).items()):
        if "layer" in key and isinstance(value, list) and len(value) == depth:
            setattr(config, key, value[:layers])
    for key, own in depths.items():
        setattr(config, key, min(own, layers))
