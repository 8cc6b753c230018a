"""Two cards whose state is a file, so that several processes can share them."""

import json
from pathlib import Path

import pynvml

CARDS = ["GPU-aa", "GPU-bb"]
DEFAULT = [877, 1312]


def fresh_state():
    card = {"application": DEFAULT, "Gpu": None, "Memory": None}
    return dict.fromkeys(CARDS, card) | {"refusals": {}, "stuck": False}


def answers(file):
    """For every function of pynvml's, so that none can reach a real card."""

    def state():
        return json.loads(Path(file).read_text())

    def change(card, **values):
        if not (now := state())["stuck"]:
            Path(f"{file}.new").write_text(json.dumps(now | {card: now[card] | values}))
            Path(f"{file}.new").replace(file)

    def current(card, clock):
        return state()[card]["Memory" if clock == pynvml.NVML_CLOCK_MEM else "Gpu"] or 877

    def by_uuid(uuid):
        if uuid not in CARDS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    known = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": CARDS.__getitem__,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetUUID": lambda card: card,
        "DeviceGetName": lambda card: "V100",
        "DeviceGetClockInfo": current,
        "DeviceGetSupportedMemoryClocks": lambda card: [877],
        "DeviceGetSupportedGraphicsClocks": lambda card, memory: [1530, 1312, 1200, 900],
        "DeviceGetApplicationsClock": lambda card, clock: state()[card]["application"][
            clock != pynvml.NVML_CLOCK_MEM
        ],
        "DeviceSetApplicationsClocks": lambda card, *clocks: change(card, application=clocks),
        "DeviceResetApplicationsClocks": lambda card: change(card, application=DEFAULT),
        "DeviceSetGpuLockedClocks": lambda card, low, high: change(card, Gpu=high),
        "DeviceSetMemoryLockedClocks": lambda card, low, high: change(card, Memory=high),
        "DeviceResetGpuLockedClocks": lambda card: change(card, Gpu=None),
        "DeviceResetMemoryLockedClocks": lambda card: change(card, Memory=None),
    }

    def answering(name):
        def answer(*arguments):
            code = state()["refusals"].get(name)
            if code or name not in known:
                raise pynvml.NVMLError(code or pynvml.NVML_ERROR_NOT_SUPPORTED)
            return known[name](*arguments)

        return answer

    is_call = ("nvmlInit", "nvmlShutdown", "nvmlDevice", "nvmlSystem", "nvmlEventSet")
    return {name: answering(name[4:]) for name in vars(pynvml) if name.startswith(is_call)}
