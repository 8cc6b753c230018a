"""A stand-in for docker and podman. Its containers are plain processes that are no children of
its client, and that outlive it, as real ones do. It refuses flags that their manuals lack."""

import contextlib
import csv
import ctypes
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

NAME, STATE = sys.argv[1], Path(sys.argv[2])
FLAGS = {
    *("rm", "interactive", "entrypoint", "stop-timeout", "log-driver", "uts", "shm-size", "user"),
    *("security-opt", "device", "gpus", "ulimit", "mount", "env", "name", "network", "init"),
    *("workdir", "cpus"),
}


def identity(image):
    return hashlib.sha256(image.encode()).hexdigest()


def refuse(message, status=125):
    print(message, file=sys.stderr)
    sys.exit(status)


def adopt_orphans():
    """As a container's first process does."""
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)


def run(arguments):
    flags = []
    while arguments[0].startswith("-"):
        if (flag := arguments.pop(0))[2:].partition("=")[0] not in FLAGS:
            refuse(f"unknown flag: {flag}")
        flags.append(flag[2:].partition("=")[::2])
    given, image = dict(flags), arguments.pop(0)
    for mount in csv.reader(value for name, value in flags if name == "mount"):
        if not Path(mount[1].removeprefix("source=")).exists():
            refuse("bind source path does not exist")
    environment = json.loads((STATE / "images" / image).read_text())
    environment |= dict(value.split("=", 1) for name, value in flags if name == "env")
    record = STATE / "containers" / given["name"]
    status, status_end = os.pipe()
    if not os.fork():
        os.setsid()
        if not os.fork():
            command = [f"/bin/{given['entrypoint']}", *arguments]
            inside = subprocess.Popen(
                command,
                env=environment,
                cwd=given.get("workdir", "/"),
                start_new_session=True,
                preexec_fn=adopt_orphans,
            )
            record.write_text(str(inside.pid))
            for descriptor in (0, 1, 2):
                os.close(descriptor)
            code = inside.wait()
            remove(record)
            os.write(status_end, str(128 - code if code < 0 else code).encode())
        os._exit(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(int(record.read_text()), number))
    sys.exit(int(os.read(status, 10)))


def remove(record):
    with contextlib.suppress(FileNotFoundError):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(record.read_text()), signal.SIGKILL)
        record.unlink()


with (STATE / "calls").open("a") as calls:
    print(json.dumps(sys.argv[3:]), file=calls)
match sys.argv[3:]:
    case ["--version"]:
        print("podman version 4.3.1" if NAME == "podman" else "Docker version 27.0.3")
    case ["info", _]:
        print('["name=seccomp,profile=builtin"]')
    case ["image", "inspect", image] if (STATE / "images" / identity(image)).exists():
        digests = [f"{image.partition(':')[0]}@sha256:{identity(image)[::-1]}"]
        prefix = "sha256:" * (NAME == "docker")
        print(json.dumps([{"Id": prefix + identity(image), "RepoDigests": digests}]))
    case ["pull", "--quiet", image] if (STATE / "registry" / identity(image)).exists():
        (STATE / "registry" / identity(image)).rename(STATE / "images" / identity(image))
    case ["pull", "--quiet", image]:
        refuse(f"pull access denied for {image}", 1)
    case ["container", "inspect", "--format={{.State.Pid}}", name]:
        print(1 if (STATE / "in-a-vm").exists() else (STATE / "containers" / name).read_text())
    case ["rm", "--force", "--volumes", name]:
        remove(STATE / "containers" / name)
    case ["pause" | "unpause" as verb, name]:
        number = signal.SIGSTOP if verb == "pause" else signal.SIGCONT
        os.killpg(int((STATE / "containers" / name).read_text()), number)
    case ["run", *arguments]:
        run(arguments)
    case _:
        refuse("no such object", 1)
