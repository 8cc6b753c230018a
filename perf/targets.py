"""What an SSH host adds to a run, on a server on loopback."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import alternate, print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import sshd
from support import COMMAND, TINY_FLAGS

RUNS = {
    "`watch -- true`": (["watch"], ["--", "true"]),
    "`run`, 3 steps of trivial": (["run"], [*TINY_FLAGS, "--steps=3", "--no-compile"]),
}


def seconds(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return [time.perf_counter() - start]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        sshd.serving(folder, environment={"TRAINMARK_CACHE": f"{folder}/cache"}) as hosts,
    ):
        hosts.config.write_text(hosts.config.read_text().replace("Kex", "#Kex"))  # ssh's default
        print_header("Command", "Here", "First on a host", "Prepared host", "Added", "Bare ssh")
        for name, (verb, rest) in RUNS.items():
            run = partial(seconds, *COMMAND, *verb, f"--results={folder}/store")
            contenders = {
                "here": partial(run, *rest),
                "host": partial(run, "--host=host0", *rest),
                "ssh": partial(seconds, "ssh", "host0", "true"),
            }
            (first,) = contenders["host"]()
            (here,), (host,), (bare,) = alternate(contenders, rounds).values()
            print_row(name, *(f"{each:.2f} s" for each in (here, first, host, host - here, bare)))
