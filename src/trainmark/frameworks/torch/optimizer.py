"""The weight update in PyTorch: its own kernels where they compute our formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from trainmark.core.errors import UsageError
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import LOSS_SCALE, UPDATES, Arrays, Updater, Variables

ARRAYS = Arrays(
    torch.sqrt, torch.sum, torch.clamp, torch.where, torch.isfinite, Tensor.to, torch.float32
)


def _has_kernel(config: TrainConfig) -> bool:
    return (
        config.optimizer != "lars"
        and config.spec.epsilon_placement == "torch"
        and not config.spec.fp16_variables
    )


def uses_fused_kernel(config: TrainConfig) -> bool:
    # Only the fused kernels can skip a step without telling the host.
    wanted = config.spec.preset == "tuned" or config.precision == "fp16"
    return wanted and _has_kernel(config) and config.optimizer != "rmsprop"


def check_sparse_gradients(module: nn.Module, config: TrainConfig) -> None:
    """Only PyTorch's plain SGD takes them, and making them dense would time other work."""
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    if not any(each.sparse and each.weight.requires_grad for each in tables):
        return
    spec = config.spec
    obstacles = {
        f"--optimizer {config.optimizer}": config.optimizer not in ("sgd", "momentum"),
        "--nesterov": spec.nesterov,
        "--weight-decay": spec.weight_decay,
        "gradient clipping": spec.clip_norm or spec.clip_value,
        "--precision fp16": config.precision == "fp16",
        "several devices": config.plan.is_distributed(spec) and spec.strategy != "independent",
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise UsageError(
            f"{spec.model} has sparse gradients, which cannot be used with {' or '.join(found)}. "
            "Change that, or build its embeddings with `sparse=False`."
        )


class Optimizer:
    """Calls the functions under `torch.optim`, whose classes would load the compiler (2 s)."""

    def __init__(self, updater: Updater, variables: dict[str, Tensor]) -> None:
        self._updater, self._variables, self._spec = updater, variables, updater.spec
        config = updater.config
        self._fused = uses_fused_kernel(config)
        self._builtin = self._fused or (_has_kernel(config) and not updater.scales_loss)
        self._lr = torch.zeros((), device=variables[UPDATES].device)
        self._formulas: Callable[[Variables], None] = self._apply_formulas
        if config.compile and not self._builtin:
            self._formulas = torch.compile(self._apply_formulas)

    @torch.no_grad()
    def step(self, gradients: Variables, lr: float) -> None:
        if self._builtin:
            self._apply_builtin(gradients, lr)
        else:
            self._lr.fill_(lr)
            self._formulas(gradients)

    def _apply_formulas(self, gradients: Variables) -> None:
        for key, value in self._updater.changes(self._variables, gradients, self._lr):
            self._variables[key].copy_(value)

    def _apply_builtin(self, gradients: Variables, lr: float) -> None:
        updater, variables, spec = self._updater, self._variables, self._spec
        scaling: dict[str, Any] = {}
        if updater.scales_loss and not (updater.clips or spec.splits_weights):
            # The kernel unscales as it goes, which saves several passes over the gradients.
            finite = torch.nn.utils.get_total_norm(gradients.values()).isfinite()
            scaling["grad_scale"] = variables[LOSS_SCALE]
        elif updater.clips and not (updater.scales_loss or spec.clip_value or spec.clip_decay):
            # In place: a copy of a large model's gradients may not fit.
            finite, factor = None, updater.clip_factor(gradients)
            for gradient in gradients.values():
                gradient.mul_(factor)
        else:
            gradients, finite = updater.prepare(variables, gradients)
        if finite is not None:
            scaling["found_inf"] = (~finite).float()
        groups: dict[tuple[float, bool], dict[str, Tensor]] = {}
        for name, gradient in gradients.items():
            groups.setdefault((updater.decay[name], gradient.is_sparse), {})[name] = gradient
        for (decay, is_sparse), group in groups.items():
            self._update_group(
                group, is_sparse, lr=lr, weight_decay=decay, maximize=False, **scaling
            )
        for key, value in updater.counters(variables, finite).items():
            variables[key].copy_(value)

    def _update_group(self, gradients: Variables, is_sparse: bool, **common: Any) -> None:
        spec, variables, optimizer = self._spec, self._variables, self._updater.config.optimizer
        tensors = [variables[name] for name in gradients], list(gradients.values())
        optimizer_state = {
            kind: [variables[f"{kind}/{name}"] for name in gradients]
            for kind in self._updater.optimizer.optimizer_state
        }
        if is_sparse:  # which no fused kernel takes
            common["has_sparse_grad"] = True
        elif self._fused:
            common["fused"] = True
        if optimizer in ("sgd", "momentum"):
            velocities: Any = optimizer_state.get("velocity", [None] * len(gradients))
            momentum = spec.momentum if optimizer_state else 0.0
            sgd(
                *tensors,
                velocities,
                momentum=momentum,
                dampening=0,
                nesterov=spec.nesterov,
                **common,
            )
            return
        # These kernels count for each tensor, and only the fused ones do so on the device.
        count = variables[UPDATES] if self._fused else self._host_count()
        counts = list(count.repeat(len(gradients)).unbind())
        if optimizer == "rmsprop":
            rmsprop(
                *tensors,
                optimizer_state["square"],
                [],
                optimizer_state["velocity"],
                counts,
                alpha=spec.rmsprop_decay,
                eps=spec.epsilon,
                momentum=spec.momentum,
                centered=False,
                **common,
            )
        else:
            adam(
                *tensors,
                optimizer_state["mean"],
                optimizer_state["square"],
                [],
                counts,
                decoupled_weight_decay=optimizer == "adamw",
                amsgrad=False,
                beta1=spec.beta1,
                beta2=spec.beta2,
                eps=spec.epsilon,
                **common,
            )

    def _host_count(self) -> Tensor:
        """Unfused kernels never skip, so the count can move to the host for good."""
        self._variables[UPDATES] = self._variables[UPDATES].cpu()
        return self._variables[UPDATES]
