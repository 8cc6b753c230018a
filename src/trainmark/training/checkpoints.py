"""A folder of checkpoints: one safetensors file each, in a form that every framework reads."""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from trainmark.core.errors import UsageError
from trainmark.core.files import lock, remove_partials, replacing
from trainmark.timing.communicator import Communicator
from trainmark.training.optimizers import LATE
from trainmark.training.trainer import State

FORMAT_VERSION = 1

_SCRATCH = ".trainmark-saving-"
_NAME = re.compile(r"step-(\d+)\.safetensors")


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a checkpoint says of itself, as JSON under the metadata key `trainmark`."""

    format_version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    optimizer: str
    seed: int
    batch_size: int
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    class_names: str | None = None  # a digest, where the training data named its classes
    tokenizer: str | None = None  # a digest, where it was text


class CheckpointFolder:
    def __init__(self, path: str, ours: Header) -> None:
        self.path, self.ours = Path(path).expanduser(), ours

    def claim(self) -> None:
        """Become the folder's only writer until this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(self.path / ".lock", timeout=0)
        except BlockingIOError:
            raise UsageError(f"Another run is writing checkpoints to {self.path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write checkpoints to {self.path}: {error}") from None
        remove_partials(self.path, "step-*")
        for leftover in self.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover)
        for file in self.files():  # any of them may be deleted to make room
            self._read(file, tensors=False)

    def files(self) -> list[Path]:
        """Oldest first."""
        if self.path.is_file():  # to evaluate one checkpoint
            return [self.path]
        matches = [(_NAME.fullmatch(file.name), file) for file in self.path.glob("step-*")]
        return [file for _, file in sorted((int(m[1]), file) for m, file in matches if m)]

    def share_newest(
        self, communicator: Communicator, last_step: int | None = None
    ) -> tuple[Header, State] | None:
        """The newest checkpoint, unless it is of step `last_step`. Only rank 0 needs the folder."""
        header, state = None, State()
        while communicator.rank == 0 and header is None and (files := self.files()):
            if last_step is not None and files[-1] in (
                self.path,
                self.path / _file_name(last_step),
            ):
                break
            with contextlib.suppress(FileNotFoundError):  # a trainer has just replaced it
                header, state = self._read(files[-1], tensors=True)
        fields = communicator.exchange(header and dataclasses.asdict(header))[0]
        return (Header(**fields), communicator.share_arrays(state)) if fields else None

    def save(self, header: Header, state: State, keep: int) -> None:
        kept = (key for key in state if not key.startswith(LATE))  # one that overflowed is skipped
        broken = next((key for key in kept if not np.isfinite(state[key]).all()), None)
        if broken:
            raise FloatingPointError(f"{broken} is not finite at step {header.step}: not saved.")
        fields = {key: value for key, value in vars(header).items() if value is not None}
        metadata = {"trainmark": json.dumps(fields)}
        try:
            self._write(_file_name(header.step), state, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Cannot write a checkpoint to {self.path}: {error}") from None
        for old in self.files()[:-keep]:
            old.unlink()

    def _write(self, name: str, state: State, metadata: dict[str, str]) -> None:
        # safetensors writes through a private file beside its target, which a kill leaves behind.
        with (
            tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self.path) as scratch,
            replacing(self.path / name) as partial,
        ):
            safetensors.numpy.save_file(state, saved := Path(scratch, name), metadata)
            partial.touch()
            shutil.copymode(partial, saved)
            saved.replace(partial)

    def _read(self, file: Path, tensors: bool) -> tuple[Header, State]:
        try:
            with safetensors.safe_open(file, "numpy") as opened:  # type: ignore[no-untyped-call,unused-ignore]
                fields = json.loads((opened.metadata() or {})["trainmark"])
                if fields["format_version"] > FORMAT_VERSION:
                    raise UsageError(f"{file} was written by a newer trainmark.")
                header = Header(**fields)
                if header.fingerprint != self.ours.fingerprint:
                    raise UsageError(
                        f"{file} is of a different model: {header.model}, where this run has "
                        f"{self.ours.model}. Choose another --checkpoint-dir."
                    )
                if len({header.tokenizer, self.ours.tokenizer} - {None}) > 1:
                    raise UsageError(
                        f"{file} was trained with another tokenizer. Use that one, or choose "
                        "another --checkpoint-dir."
                    )
                digests = {header.class_names, self.ours.class_names}
                if len(digests - {None}) > 1:
                    raise UsageError(
                        f"{file} was trained on other class names than this data's, so the "
                        "labels would not match. Use data with the same class folders, or choose "
                        "another --checkpoint-dir."
                    )
                keys = opened.keys() if tensors else []
                return header, {key: opened.get_tensor(key) for key in keys}
        except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UsageError(f"{file} is damaged, or not a trainmark checkpoint: {error}") from None


def _file_name(step: int) -> str:
    return f"step-{step:09d}.safetensors"
