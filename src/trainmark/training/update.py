"""From gradients to new variables: loss scale, clipping, the rule, and skipping on overflow.

Nothing here reads a value, so it can be traced by a compiler and never waits for the device.

Variables have one flat naming in every framework and in checkpoints: `conv_1.weight` for a weight,
`velocity/conv_1.weight` for its optimizer slot, and `counter/updates` for a counter.
"""

from collections.abc import Callable, Iterator, Mapping

from trainmark.training.config import TrainConfig
from trainmark.training.rules import RULES, Array, Arrays, Step

UPDATES = "counter/updates"
LOSS_SCALE = "counter/loss_scale"
CLEAN_STEPS = "counter/clean_steps"
SKIPPED_STEPS = "counter/skipped_steps"

# In checkpoints: a gradient that waits to be applied, and the weights that a worker trails with.
LATE, STAGED = "late/", "staged/"

LOSS_SCALE_RANGE = (2.0**-14, 2.0**24)

Variables = Mapping[str, Array]


def weight_name(key: str) -> str:
    """The weight that a variable is, or is a slot of."""
    return key.rpartition("/")[2]


class Updater:
    def __init__(self, xp: Arrays, config: TrainConfig, is_norm: Mapping[str, bool]) -> None:
        """`is_norm` names every trainable weight, and says whether it is a normalisation's."""
        self.xp, self.config, self.spec = xp, config, config.spec
        self.rule = RULES[self.spec.optimizer]
        self.decay = {
            name: 0.0 if norm else self.spec.weight_decay for name, norm in is_norm.items()
        }
        self.loss_factor = 1 / self.spec.accumulate
        self.clips = bool(self.spec.clip_norm or self.spec.clip_value)
        self.is_norm = is_norm
        # Where other processes hold the other weights, this adds their figure to ours.
        self.over_shards: Callable[[Array], Array] = lambda value: value
        self.scales_loss = config.precision == "fp16" and config.spec.trains

    def slot_keys(self, name: str) -> list[str]:
        return [f"{slot}/{name}" for slot in self.rule.slots]

    def first_slots(self) -> dict[str, float]:
        """Each slot's fill value. Slots are fp32, and shaped like their weights."""
        keys = [key for name in self.decay for key in self.slot_keys(name) if self.spec.trains]
        return {
            key: self.spec.rmsprop_initial if key.startswith("square/") else 0.0 for key in keys
        }

    def first_counters(self) -> dict[str, float]:
        """Counters are fp32 scalars."""
        scale = self.spec.loss_scale or self.spec.initial_loss_scale
        scaling = {LOSS_SCALE: scale, CLEAN_STEPS: 0.0, SKIPPED_STEPS: 0.0}
        return {UPDATES: 0.0} | (scaling if self.scales_loss else {})

    def objective(self, variables: Variables, loss: Array) -> Array:
        """What to differentiate, for one of a step's batches."""
        if self.scales_loss:
            loss = loss * variables[LOSS_SCALE]
        return loss if self.loss_factor == 1 else loss * self.loss_factor

    def unscale(self, variables: Variables, gradients: Variables) -> tuple[Variables, Array]:
        """The true gradients, and whether they are all finite (None without a loss scale)."""
        if not self.scales_loss:
            return gradients, None
        xp, scale = self.xp, variables[LOSS_SCALE]
        gradients = {name: xp.cast(g, xp.float32) / scale for name, g in gradients.items()}
        return gradients, xp.isfinite(sum(xp.sum(g) for g in gradients.values()))

    def clip(self, variables: Variables, gradients: Variables) -> Variables:
        xp, spec = self.xp, self.spec
        if bound := spec.clip_value:
            gradients = {name: xp.clip(g, -bound, bound) for name, g in gradients.items()}
        if spec.clip_norm:
            norm = xp.sqrt(self.over_shards(sum(xp.sum(g * g) for g in gradients.values())))
            factor = xp.clip(spec.clip_norm / (norm + 1e-6), 0.0, 1.0)
            gradients = {name: g * factor for name, g in gradients.items()}
        return gradients

    def prepare(self, variables: Variables, gradients: Variables) -> tuple[Variables, Array]:
        gradients, finite = self.unscale(variables, gradients)
        return self.clip(variables, gradients) if self.clips else gradients, finite

    def changes(
        self, variables: Variables, gradients: Variables, rate: Array
    ) -> Iterator[tuple[str, Array]]:
        """Every variable's next value. The caller may store each one as it comes."""
        xp = self.xp
        gradients, finite = self.prepare(variables, gradients)
        count = variables[UPDATES] + 1
        for name, gradient in gradients.items():
            keys = [name, *self.slot_keys(name)]
            weight, *slots = old = [variables[key] for key in keys]
            step = Step(
                xp, self.spec, xp.cast(weight, xp.float32), gradient, self.decay[name], rate, count
            )
            for key, before, after in zip(keys, old, self.rule.formula(step, *slots), strict=True):
                after = xp.cast(after, before.dtype)
                yield key, after if finite is None else xp.where(finite, after, before)
        yield from self.counters(variables, finite).items()

    def counters(self, variables: Variables, finite: Array) -> dict[str, Array]:
        xp = self.xp
        if finite is None:
            return {UPDATES: variables[UPDATES] + 1}
        applied = xp.cast(finite, xp.float32)
        changed = {
            UPDATES: variables[UPDATES] + applied,
            SKIPPED_STEPS: variables[SKIPPED_STEPS] + (1 - applied),
        }
        if self.spec.loss_scale is None:
            clean, scale = (variables[CLEAN_STEPS] + 1) * applied, variables[LOSS_SCALE]
            grows = xp.cast(clean >= self.spec.loss_scale_period, xp.float32)
            scale = xp.where(finite, scale * (1 + grows), scale / 2)
            changed[LOSS_SCALE] = xp.clip(scale, *LOSS_SCALE_RANGE)
            changed[CLEAN_STEPS] = clean * (1 - grows)
        return changed
