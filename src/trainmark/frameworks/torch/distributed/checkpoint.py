"""A rank's shard of a checkpoint, through torch.distributed.checkpoint and with no pickle."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

# Each rank works alone, since `training/checkpoints.py` decides when a checkpoint is whole.
warnings.filterwarnings("ignore", "torch.distributed is disabled")


def is_first_copy(variable: Tensor, rank: int) -> bool:
    """Of the ranks that hold the same slice, one saves it."""
    if not isinstance(variable, DTensor):
        return rank == 0
    mesh = variable.device_mesh
    position = zip(variable.placements, mesh.get_coordinate() or (), strict=True)
    is_first_here = not any(index for placement, index in position if placement.is_replicate())
    return is_first_here and 0 in mesh.mesh  # other meshes hold copies of all of it


def save(variables: Mapping[str, Tensor], folder: Path) -> None:
    for key, variable in variables.items():
        own = variable.to_local() if isinstance(variable, DTensor) else variable
        if not own.isfinite().all():
            raise FloatingPointError(f"{key} is not finite, so no checkpoint was saved.")
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)  # type: ignore[attr-defined]
    try:
        dcp.save(dict(variables), storage_writer=writer, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(str(error.failures[0][0])) from None


def load(variables: Mapping[str, Tensor], folder: Path) -> None:
    """In place. Each rank reads its own slices, however they were cut when they were saved."""
    reader = dcp.HuggingFaceStorageReader(str(folder))  # type: ignore[attr-defined]
    saved = reader.read_metadata().state_dict_metadata
    wanted = {key: variable for key, variable in variables.items() if key in saved}
    dcp.load(wanted, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
