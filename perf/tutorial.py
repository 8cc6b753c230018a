"""Run docs/tutorial.md in a scratch folder, and put the real output in the page.

Every `sh` block runs, and a `text` block right after it is replaced by its standard output. A
`yaml` block is saved under the name in its first line. Use an idle machine. The exit status is 1
if a command ends otherwise than the page says: with 0, unless a comment says `exits with N`.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
FILE = re.compile(r"^```yaml\n(# (\S+)\n.*?)^```$", re.M | re.S)
STEP = re.compile(r"^(```sh\n([^\n]+)\n```\n)(\n```text\n.*?^```\n)?", re.M | re.S)
COLUMNS = 100


def run(command, folder):
    environment = os.environ | {"COLUMNS": str(COLUMNS), "NO_COLOR": "1"}
    environment.pop("TRAINMARK_RESULTS", None)
    environment["TRAINMARK_CACHE"] = str(folder / ".cache")  # a new user has no measured peaks
    words = [sys.executable, "-m", *shlex.split(command, comments=True)]
    print(f"$ {command}", file=sys.stderr)
    return subprocess.run(words, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def neutral(output, folder):
    """Without this machine's paths and name."""
    output = output.replace(str(folder), "/home/me/tutorial")
    output = re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "myhost", output)
    return "\n".join(line.rstrip() for line in output.strip("\n").splitlines())


def main():
    page, surprises = PAGE.read_text("utf-8"), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        for content, name in FILE.findall(page):
            (folder / name).write_text(content)

        def with_output(step):
            block, command, old_output = step.groups()
            done = run(command, folder)
            expected = re.search(r"# exits with (\d+)", command)
            if done.returncode != (int(expected[1]) if expected else 0):
                surprises.append(f"`{command}` exited with {done.returncode}.")
            if not old_output:
                return block
            return f"{block}\n```text\n{neutral(done.stdout, folder)}\n```\n"

        PAGE.write_text(STEP.sub(with_output, page), "utf-8")
    sys.exit("\n".join(surprises) or 0)


if __name__ == "__main__":
    main()
