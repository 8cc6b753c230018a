"""`--tokenizer`: raw bytes, or a tokenizer.json, which holds no code."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.core.errors import UsageError, import_optional

CHOICES = (
    "--tokenizer takes a Hugging Face name such as openai-community/gpt2, a tokenizer.json or "
    "its folder, or bytes, which needs no download."
)

_FILE, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    digest: str
    vocabulary: int
    end_of_text: int
    encode: Callable[[list[str]], Sequence[Any]]  # the tokens of each text


def load_tokenizer(source: str) -> Tokenizer:
    if source.lower() == "bytes":
        return Tokenizer(
            "bytes", 257, 256, lambda texts: [np.frombuffer(t.encode(), np.uint8) for t in texts]
        )
    tokenizers = import_optional("tokenizers", "--tokenizer")
    file, config = _find_files(source)
    try:
        content = file.read_text("utf-8-sig")
        loaded = tokenizers.Tokenizer.from_str(content)
        named = json.loads(config.read_bytes()).get("eos_token") if config else None
    except Exception as error:  # the library raises no narrower kind
        raise UsageError(f"Cannot load the tokenizer {source}: {error}. {CHOICES}") from None
    loaded.no_truncation()
    loaded.no_padding()
    ids: dict[str, int] = loaded.get_vocab()
    size = max(ids.values(), default=-1) + 1
    ends = (named.get("content") if isinstance(named, dict) else named, *_END_TOKENS)
    end = next((ids[token] for token in ends if token in ids), size)

    def encode(texts: list[str]) -> list[Any]:
        try:
            return [each.ids for each in loaded.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # as for a word that it lacks, with no token for unknown ones
            raise UsageError(f"The tokenizer {source} fails on this text: {error}.") from None

    digest = hashlib.sha256(f"{end} {content}".encode()).hexdigest()[:16]
    return Tokenizer(digest, max(size, end + 1), end, encode)


def _find_files(source: str) -> tuple[Path, Path | None]:
    path = Path(source).expanduser()
    looks_local = source.startswith((".", "/", "~")) or source.count("/") > 1
    if not (path.exists() or looks_local or path.suffix == ".json"):
        return _download(source)
    file = path / _FILE if path.is_dir() else path
    if not file.is_file():
        raise UsageError(f"There is no {file} on the measured host. {CHOICES}")
    config = file.with_name(_CONFIG)
    return file, config if config.is_file() else None


def _download(name: str) -> tuple[Path, Path | None]:
    hub = import_optional("huggingface_hub", "--tokenizer")
    try:
        file = Path(hub.hf_hub_download(name, _FILE))
        try:
            return file, Path(hub.hf_hub_download(name, _CONFIG))
        except hub.errors.EntryNotFoundError:
            return file, None
    except Exception as error:  # its errors share no base
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"The Hub did not give the {_FILE} of {name} ({cause}). It may be missing, or gated "
            f"and need HF_TOKEN. {CHOICES}"
        ) from None
