"""Whether exporting and importing stay linear: python perf/exchange.py [RUNS]

RUNS is the larger store, 10,000 unless given. The smaller is a tenth of it.
"""

import json
import sys
import tempfile
from pathlib import Path

from harness import print_header, print_row
from store import fill, seconds

import trainmark

FORMATS = ("json", "csv", "perfkit", "perfkit-csv")


def microseconds_a_run(folder, result, count):
    store, found = folder / "store", {}
    fill(store, result, count)
    for name in FORMATS:
        flags = ["--format", name, "--output", folder / name, "--results", store]
        (found[f"export {name}"],) = seconds("results", "export", *flags)
    for name in ("json", "perfkit"):
        if (folder / name).stat().st_size < 2**31:
            target = folder / f"from-{name}"
            (found[f"import {name}"],) = seconds("import", folder / name, "--results", target)
    return {name: total / count * 1e6 for name, total in found.items()}


if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as scratch:
        real = trainmark.run(model="lenet", steps=20, results=Path(scratch, "real"), quiet=True)
        text = json.dumps(real.to_dict() | {"id": "THE-ID"}, indent=2)
        few, many = (microseconds_a_run(Path(scratch, str(n)), text, n) for n in (most // 10, most))
    print_header("Command", f"µs a run, of {most // 10:,}", f"Of {most:,}", "Ratio")
    for name, cost in many.items():
        print_row(name, f"{few[name]:,.0f}", f"{cost:,.0f}", f"{cost / few[name]:.2f}")
