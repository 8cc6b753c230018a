"""The Spec of `trainmark run input`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.base import Spec
from trainmark.spec.data import DataOptions
from trainmark.spec.options import POSITIVE, Needs, option, options_of
from trainmark.spec.train import BATCH_SIZES

_OURS_ALONE = ("distortions", "resize", "cache", "cold", "skip_bad")


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    group: ClassVar[str] = "Experiment"

    loader: Literal["trainmark", "dataloader", "tfdata", "slicing", "generator"] = option(
        "trainmark",
        "setting",
        "Data loader to measure: trainmark's, PyTorch's DataLoader, tf.data, array slicing, or "
        "a row-by-row generator.",
    )
    batch_size: int = option(64, "work", "Batch size, in images.", BATCH_SIZES)
    model: str | None = option(
        None, "work", "Feed the batches to this model. Default: measure the loader alone."
    )
    restart: bool = option(False, "setting", "Restart the loader at every epoch.")
    switch_every: int | None = option(
        None,
        "work",
        "Switch between training and validation data after this many batches.",
        POSITIVE,
    )
    copy_back: bool = option(
        False,
        "work",
        "Also copy each batch from the device back to the host.",
        needs=Needs("--model", lambda spec: spec.model),
    )


@dataclass(frozen=True, kw_only=True)
class InputSpec(Spec, DataOptions, LoaderOptions):
    """Measure an input pipeline, alone or feeding a model."""

    benchmark: ClassVar[str] = "input"

    @property
    def runs_model(self) -> bool:
        return self.model is not None

    def check_together(self) -> None:
        if self.data is None:
            raise UsageError("`run input` needs --data DIR. `trainmark data make DIR` writes some.")
        if self.model is None and self.device == "gpu":
            raise UsageError("--device gpu needs --model: a pipeline alone runs on the CPU.")
        own = "tensorflow" if self.loader == "tfdata" else "torch"
        if self.model is None and self.framework not in (own, "torch"):
            raise UsageError(f"--framework {self.framework} has no effect here without --model.")
        unused = {
            "trainmark": (),
            "dataloader": _OURS_ALONE,
            "tfdata": _OURS_ALONE,
        }.get(self.loader, (*_OURS_ALONE, "loader_threads", "prefetch"))
        for each in options_of(InputSpec):
            if each.name in unused and getattr(self, each.name) != each.default:
                raise UsageError(f"--loader {self.loader} has no {each.flag}.")
