"""Two CPU ranks of ResNet-50 under each strategy, against plain DDP; and eight ranks' start-up."""

import argparse
import socket
import statistics
import time
from functools import partial

from harness import alternate, baseline, ours, print_header, print_row

BATCH, STEPS = 8, 3
STRATEGIES = {
    "independent": {"strategy": "independent"},
    "allreduce": {},
    "parameter_server": {"strategy": "parameter_server"},
    "parameter_server, 1 server": {"strategy": "parameter_server", "servers": 1},
    "sharded": {"strategy": "sharded"},
}


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        where = ["--master-addr", "127.0.0.1", "--master-port", str(listener.getsockname()[1])]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *where]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return baseline(
        "distributed", "resnet50", BATCH, STEPS, launcher=launcher, environment=environment
    )


def eight_ranks():
    start = time.perf_counter()
    ours(model="trivial", devices=8, device="cpu", steps=10)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    common = {"batch_size": BATCH, "steps": STEPS, "warmup": 2, "devices": 2, "device": "cpu"}
    contenders = {name: partial(ours, **common, **each) for name, each in STRATEGIES.items()}
    medians = alternate({"plain DDP": torchrun} | contenders, parser.parse_args().rounds)
    plain, ceiling = medians["plain DDP"][0], medians["independent"][0]
    print_header("Two ranks", "Images/s", "Over plain DDP", "Of independent")
    for name, (rate, _) in medians.items():
        print_row(name, f"{rate:.2f}", f"{rate / plain:.2f}x", f"{rate / ceiling:.0%}")
    seconds = statistics.median(eight_ranks() for _ in range(3))
    print(f"\nEight ranks of trivial, 10 steps, from start to end: {seconds:.1f} s")
