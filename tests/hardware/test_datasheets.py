"""The table of cards: short names, and peaks by the exact name."""

import pytest

from trainmark.accelerators.cuda import Gpu
from trainmark.accelerators.datasheets import CARDS, datasheet_tflops, find_card
from trainmark.benchmarks import peaks
from trainmark.core.errors import UsageError
from trainmark.timing.communicator import SINGLE_PROCESS


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("H100", "NVIDIA H100 80GB HBM3"),
        ("h100-sxm5-80gb", "NVIDIA H100 80GB HBM3"),
        ("H100_PCIE", "NVIDIA H100 PCIe"),
        ("A100-80GB", "NVIDIA A100-SXM4-80GB"),
        (" a100 40 GB pcie ", "NVIDIA A100-PCIE-40GB"),
        ("RTX 4090", "NVIDIA GeForce RTX 4090"),
        ("rtx5090", "NVIDIA GeForce RTX 5090"),
        ("L4", "NVIDIA L4"),
        ("A10", "NVIDIA A10"),
        ("H200", "NVIDIA H200"),
        *((card.name, card.name) for card in CARDS),
    ],
)
def test_a_short_name_finds_its_card(text, name):
    assert find_card(text).name == name


def test_an_ambiguous_name_lists_the_choices():
    with pytest.raises(UsageError, match=r"Several.*A100-SXM4-40GB, NVIDIA A100-SXM4-80GB\.$"):
        find_card("A100")


@pytest.mark.parametrize("text", ["", "NVIDIA", "80GB", "L40", "A10G", "H200 NVL", "RTX 4090 D"])
def test_no_other_card_stands_in_for_an_unknown_one(text):
    with pytest.raises(UsageError, match="Unknown GPU model"):
        find_card(text)


def test_a_peak_needs_the_exact_name_the_whole_card_and_the_precision():
    card = Gpu("NVIDIA H100 80GB HBM3", "GPU-a", 85_017_493_504, 9)
    assert [datasheet_tflops(card, each) for each in ("bf16", "tf32", "fp8")] == [989, 494.7, None]
    assert datasheet_tflops(card._replace(name="NVIDIA H100"), "bf16") is None
    assert datasheet_tflops(card._replace(memory=card.memory // 2), "bf16") is None


def test_a_jobs_datasheet_peak_is_the_sum_of_its_cards(on_ranks, monkeypatch):
    h100, a100 = (
        Gpu(card.name, card.name, card.memory, 9) for card in map(find_card, ["H100", "A100-80GB"])
    )

    def of_ranks(*cards):
        return on_ranks(2, lambda own: peaks.datasheet_flops(cards[own.rank], "bf16", 2, own))

    assert of_ranks(h100, a100) == [1301e12] * 2
    assert of_ranks(h100, h100) == [989e12] * 2  # two ranks on one card
    assert of_ranks(h100, a100._replace(name="NVIDIA A30")) == [None] * 2
    monkeypatch.setattr(peaks, "cuda_device", [h100, a100].__getitem__)
    assert peaks.datasheet_flops(h100, "bf16", 2, SINGLE_PROCESS) == 1301e12
