import json
import os
from pathlib import Path

import nvml_stand_in
import pynvml
import pytest


class Cards:
    def __init__(self, file):
        self.file = file
        file.write_text(json.dumps(nvml_stand_in.fresh_state()))

    def state(self):
        return json.loads(self.file.read_text())

    def change(self, **values):
        self.file.write_text(json.dumps(self.state() | values))

    def graphics(self):
        states = map(self.state().get, nvml_stand_in.CARDS)
        return [card["Gpu"] or card["application"][1] for card in states]


@pytest.fixture(autouse=True)
def cards(tmp_path, monkeypatch):
    """The stand-in for NVML, here and in every Python that a test starts."""
    cards = Cards(tmp_path / "cards.json")
    for name, answer in nvml_stand_in.answers(cards.file).items():
        monkeypatch.setattr(pynvml, name, answer)
    (tmp_path / "sitecustomize.py").write_text(
        f"import pynvml, nvml_stand_in\n"
        f"vars(pynvml).update(nvml_stand_in.answers({str(cards.file)!r}))"
    )
    folders = [tmp_path, Path(nvml_stand_in.__file__).parent]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    return cards
