"""Run the scripts that docs/performance.md names, and put what they print in their places.

    python perf/regenerate.py [NAME...]

A place is `<!-- NAME: SCRIPT ARGUMENTS -->` up to `<!-- end -->`. One whose arguments name a
variable that is not set is left as it is, and so is one whose script fails; the exit status is
then 1.
"""

import os
import re
import shlex
import string
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"
PLACE = re.compile(r"(<!-- (\S+): ([^\n]+) -->\n).*?(<!-- end -->)", re.S)


def measure(command):
    try:
        words = [string.Template(word).substitute(os.environ) for word in shlex.split(command)]
    except KeyError as name:
        print(f"Set {name} for `{command}`.", file=sys.stderr)
        return None
    print(f"Running {command}", file=sys.stderr)
    script = [sys.executable, HERE / words[0], *words[1:]]
    done = subprocess.run(script, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else done.stdout.strip()


def put(name, table):
    def filled(place):
        return f"{place[1]}\n{table}\n\n{place[4]}" if place[2] == name else place[0]

    PAGE.write_text(PLACE.sub(filled, PAGE.read_text()))


if __name__ == "__main__":
    commands = {place[2]: place[3] for place in PLACE.finditer(PAGE.read_text())}
    if unknown := set(sys.argv[1:]) - commands.keys():
        sys.exit(f"No table is called {', '.join(unknown)}. Choose from: {', '.join(commands)}.")
    left = []
    for name in sys.argv[1:] or commands:
        if table := measure(commands[name]):
            put(name, table)
        else:
            left.append(name)
    sys.exit(f"Not measured: {', '.join(left)}." if left else 0)
