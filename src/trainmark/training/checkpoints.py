"""A folder of checkpoints in safetensors, which every framework reads.

Each is one file or, for a sharded language model, a folder with a file for each rank.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from trainmark.core.errors import UsageError
from trainmark.core.files import lock, remove_partials, replacing
from trainmark.timing.communicator import Communicator
from trainmark.training.optimizers import LATE
from trainmark.training.trainer import State

FORMAT_VERSION = 2  # of a sharded checkpoint; a single file is still version 1

_SCRATCH = ".trainmark-saving-"
_NAME = re.compile(r"step-(\d+)\.(safetensors|shards)")
_COMMON = "common.safetensors"  # among shards: the header, and what no rank splits
_POLL_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a checkpoint says of itself, as JSON under the metadata key `trainmark`."""

    format_version: int = 1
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
    shards: int | None = None  # the count of ranks that saved it, if each saved its own part


class CheckpointFolder:
    def __init__(self, path: str, ours: Header, former_fingerprint: str | None = None) -> None:
        self.path, self.ours = Path(path).expanduser(), ours
        self._fingerprints = ours.fingerprint, former_fingerprint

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

    def require_shared(self, communicator: Communicator) -> None:
        """After rank 0's `claim`."""
        mark = self.path / f"{_SCRATCH}{uuid.uuid4().hex}"
        if communicator.rank == 0:
            mark.mkdir()
        is_seen = communicator.exchange((self.path / communicator.exchange(mark.name)[0]).exists())
        if communicator.rank == 0:
            mark.rmdir()
        if not all(is_seen):
            raise UsageError(
                f"Each rank saves its own part of a sharded model, so every host must see the same "
                f"--checkpoint-dir. Rank {is_seen.index(False)} does not see rank 0's."
            )

    def files(self) -> list[Path]:
        """Oldest first."""
        if self.path.is_file() or (self.path / _COMMON).is_file():  # to evaluate one checkpoint
            return [self.path]
        matches = [(_NAME.fullmatch(file.name), file) for file in self.path.glob("step-*")]
        return [file for _, file in sorted((int(m[1]), file) for m, file in matches if m)]

    def share_newest(
        self, communicator: Communicator, last_step: int | None = None, *, joins: bool = True
    ) -> tuple[Header, State] | None:
        """The newest checkpoint, unless it is of step `last_step`. Only rank 0 needs the folder.

        Without `joins`, the state leaves out any shards.
        """
        header, state = None, State()
        while communicator.rank == 0 and header is None and (files := self.files()):
            if last_step is not None and files[-1] in (
                self.path,
                self.path / _file_name(last_step),
                self.shards_of(last_step),
            ):
                break
            with contextlib.suppress(FileNotFoundError):  # a trainer has just replaced it
                header, state = self._read(files[-1], tensors=True)
                if header.shards and joins:
                    state |= _joined(files[-1])
        fields = communicator.exchange(header and dataclasses.asdict(header))[0]
        return (Header(**fields), communicator.share_arrays(state)) if fields else None

    def shards_of(self, step: int) -> Path:
        return (self.path / _file_name(step)).with_suffix(".shards")

    def save_shard(self, step: int, rank: int, write: Callable[[Path], None]) -> None:
        """Every rank's comes first. Then rank 0 calls `save`, which waits for them all."""
        own = self._scratch(step) / f"rank-{rank}"
        try:
            own.mkdir(parents=True)
            write(own)
            if not any(own.iterdir()):  # this rank holds only copies
                safetensors.numpy.save_file({}, own / "empty")
            with replacing(own.parent / _shard_name(rank)) as partial:
                _move(next(own.iterdir()), partial)
                shutil.rmtree(own)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Cannot write a checkpoint to {self.path}: {error}") from None

    def _scratch(self, step: int) -> Path:
        return self.path / f"{_SCRATCH}{step}"

    def save(self, header: Header, state: State, keep: int) -> None:
        kept = (key for key in state if not key.startswith(LATE))  # one that overflowed is skipped
        broken = next((key for key in kept if not np.isfinite(state[key]).all()), None)
        if broken:
            raise FloatingPointError(f"{broken} is not finite at step {header.step}: not saved.")
        fields = {key: value for key, value in vars(header).items() if value is not None}
        metadata = {"trainmark": json.dumps(fields)}
        try:
            if header.shards:
                scratch = self._scratch(header.step)
                self._write(scratch / _COMMON, state, metadata)
                while len(list(scratch.glob("shard-*"))) < header.shards:
                    time.sleep(_POLL_SECONDS)  # a rank that fails ends the whole job
                scratch.rename(self.shards_of(header.step))
            else:
                self._write(self.path / _file_name(header.step), state, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Cannot write a checkpoint to {self.path}: {error}") from None
        for old in self.files()[:-keep]:
            if old.is_dir():  # out of sight first, so that no reader finds half of it
                shutil.rmtree(old.rename(self.path / f"{_SCRATCH}{old.name}"))
            else:
                old.unlink()

    def _write(self, file: Path, state: State, metadata: dict[str, str]) -> None:
        # safetensors writes through a private file beside its target, which a kill leaves behind.
        with (
            tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self.path) as scratch,
            replacing(file) as partial,
        ):
            safetensors.numpy.save_file(state, saved := Path(scratch, file.name), metadata)
            _move(saved, partial)

    def _read(self, file: Path, tensors: bool) -> tuple[Header, State]:
        try:
            with _open(file / _COMMON if file.is_dir() else file) as opened:
                fields = json.loads((opened.metadata() or {})["trainmark"])
                if fields["format_version"] > FORMAT_VERSION:
                    raise UsageError(f"{file} was written by a newer trainmark.")
                header = Header(**fields)
                if header.fingerprint not in self._fingerprints:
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
                for rank in range(header.shards or 0):
                    if file.is_dir() and not (file / _shard_name(rank)).exists():
                        raise UsageError(f"{file} is damaged: it lacks {_shard_name(rank)}.")
                    _open(file / _shard_name(rank))
                keys = opened.keys() if tensors else []
                return header, {key: opened.get_tensor(key) for key in keys}
        except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UsageError(f"{file} is damaged, or not a trainmark checkpoint: {error}") from None


def _file_name(step: int) -> str:
    return f"step-{step:09d}.safetensors"


def _shard_name(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def _open(file: Path) -> Any:
    return safetensors.safe_open(file, "numpy")  # type: ignore[no-untyped-call,unused-ignore]


def _move(private: Path, target: Path) -> None:
    """With the permissions of any new file."""
    target.touch()
    shutil.copymode(target, private)
    private.replace(target)


def _joined(folder: Path) -> State:
    """Whole arrays from torch.distributed.checkpoint's slices, for a job that splits nothing."""
    slices: dict[str, list[tuple[Any, Any]]] = {}
    for file in folder.glob("shard-*"):
        with _open(file) as opened:
            places = json.loads((opened.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
            for key, place in places.items():
                slices.setdefault(key, []).append((place["saved_offsets"], opened.get_tensor(key)))
    state = State()
    while slices:
        key, parts = slices.popitem()
        ends = [np.add(start, part.shape, dtype=int) for start, part in parts]
        state[key] = np.empty(np.max(ends, axis=0), parts[0][1].dtype)
        for (start, part), end in zip(parts, ends, strict=True):
            state[key][tuple(map(slice, start, end))] = part
    return state
