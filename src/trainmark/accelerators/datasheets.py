"""What NVIDIA's datasheets promise for each card, under the name that the driver gives it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainmark.accelerators.cuda import Gpu
from trainmark.core.errors import UsageError

MIB = 2**20


@dataclass(frozen=True)
class Datasheet:
    name: str
    memory: int  # in bytes: nvidia-smi's total, with ECC as shipped
    compute_capability: tuple[int, int]
    tflops: Mapping[str, float]  # by --precision: dense, and accumulated in fp32


def _half(tflops: float) -> dict[str, float]:
    return {"bf16": tflops, "fp16": tflops}


_V100 = {"fp32": 15.7, "fp16": 125.0}
_A100 = {"fp32": 19.5, "tf32": 156.0} | _half(312)
_HOPPER = {"fp32": 66.9, "tf32": 494.7} | _half(989)
_H100 = Datasheet("NVIDIA H100 80GB HBM3", 81_559 * MIB, (9, 0), _HOPPER)

CARDS = (
    Datasheet("Tesla V100-SXM2-16GB", 16_384 * MIB, (7, 0), _V100),
    Datasheet("Tesla V100-SXM2-32GB", 32_768 * MIB, (7, 0), _V100),
    Datasheet("Tesla T4", 15_360 * MIB, (7, 5), {"fp32": 8.1, "fp16": 65}),
    Datasheet("NVIDIA A10", 23_028 * MIB, (8, 6), {"fp32": 31.2, "tf32": 62.5} | _half(125)),
    Datasheet("NVIDIA L4", 23_034 * MIB, (8, 9), {"fp32": 30.3, "tf32": 60} | _half(121)),
    Datasheet("NVIDIA L40S", 46_068 * MIB, (8, 9), _half(362)),
    Datasheet("NVIDIA A100-SXM4-40GB", 40_960 * MIB, (8, 0), _A100),
    Datasheet("NVIDIA A100-SXM4-80GB", 81_920 * MIB, (8, 0), _A100),
    Datasheet("NVIDIA A100-PCIE-40GB", 40_960 * MIB, (8, 0), _A100),
    Datasheet("NVIDIA A100 80GB PCIe", 81_920 * MIB, (8, 0), _A100),
    _H100,
    Datasheet("NVIDIA H100 PCIe", 81_559 * MIB, (9, 0), {"fp32": 51.2, "tf32": 378} | _half(756)),
    Datasheet("NVIDIA H100 NVL", 95_830 * MIB, (9, 0), _half(835)),
    Datasheet("NVIDIA H200", 143_771 * MIB, (9, 0), _HOPPER),
    Datasheet("NVIDIA GH200 480GB", 97_871 * MIB, (9, 0), _HOPPER),
    Datasheet("NVIDIA B200", 183_359 * MIB, (10, 0), _half(2250)),
    Datasheet(
        "NVIDIA GeForce RTX 4090", 24_564 * MIB, (8, 9), {"fp32": 82.6, "tf32": 82.6} | _half(165.2)
    ),
    Datasheet("NVIDIA GeForce RTX 5090", 32_607 * MIB, (12, 0), _half(209.5)),
)


def datasheet_tflops(gpu: Gpu, precision: str) -> float | None:
    """Only the exact name will do: an L4 is no L40S. A slice of a card has less memory."""
    for card in CARDS:
        if card.name == gpu.name and gpu.memory > 0.9 * card.memory:
            return card.tflops.get(precision)
    return None


def find_card(text: str) -> Datasheet:
    """The card whose name has all these words. Of one card's two forms, SXM is the usual one."""
    asked = _words(text)
    found = [card for card in CARDS if asked & _models(card) and asked <= _words_for(card)]
    found = [card for card in found if "sxm" in _words_for(card)] or found
    if len(found) == 1:
        return found[0]
    problem = "Several GPU models match" if found else "Unknown GPU model"
    choices = ", ".join(card.name for card in found or CARDS)
    raise UsageError(f"{problem} {text!r}. Choose from: {choices}.")


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=rtx)(?=\d)", " ", name.lower())
    spaced = re.sub(r"(?<=\d) *gb?\b", "gb", re.sub(r"sxm\d", "sxm", spaced))
    return set(re.findall(r"[^\s_-]+", spaced))


def _words_for(card: Datasheet) -> set[str]:
    """The driver's name does not always say the maker, the form or the memory."""
    unsaid = {_H100.name: "sxm", "NVIDIA H200": "sxm 141gb", "NVIDIA H100 PCIe": "80gb"}
    return _words(f"nvidia {card.name} {unsaid.get(card.name, '')}")


def _models(card: Datasheet) -> set[str]:
    """`h100` or `4090`, but not `80gb`, which alone names no card."""
    return {word for word in _words(card.name) if re.fullmatch(r"[a-z]{0,2}\d+s?", word)}
