"""A job's checkpoints. safetensors is imported only for a run that has some."""

import importlib
from typing import TYPE_CHECKING

from trainmark.benchmarks.train.job import Job
from trainmark.machine.packages import supplying_packages

if TYPE_CHECKING:
    from trainmark.training.checkpoints import CheckpointFolder


def checkpoint_folder(job: Job) -> "CheckpointFolder":
    supplying_packages(lambda: importlib.import_module("safetensors"))
    from trainmark.training.checkpoints import CheckpointFolder, Header

    spec, (size, channels, classes, _) = job.spec, job.examples
    assert spec.checkpoint_dir
    form = "/tensorflow" if spec.epsilon_placement != "torch" else ""
    ours = Header(
        model=f"{spec.model} (size {size}, {channels or 'no'} channels, {classes} classes)",
        fingerprint=job.model.fingerprint,
        optimizer="none" if spec.forward_only else spec.optimizer + form,
        seed=spec.seed,
        batch_size=spec.global_batch,
    )
    return CheckpointFolder(spec.checkpoint_dir, ours)
