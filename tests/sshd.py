"""Real SSH servers on loopback, with keys, homes and configuration of their own.

    with sshd.serving(tmp_path, count=2) as hosts:
        cli("run", *hosts.flags(0), ...)                  # or flags() for all of them
        trainmark.run(**hosts.options(0, 1), each=True)

While they serve, `ssh` on the PATH reads `hosts.config` in place of the user's and the system's.
"""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
from support import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
USER = getpass.getuser()


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    home: Path  # its `.profile` is read before every command
    public_key: str

    @property
    def address(self):
        return f"ssh://{USER}@127.0.0.1:{self.port}"

    def sessions(self):
        """Every process that it has started."""
        return psutil.Process(self.process.pid).children(recursive=True)


@dataclass
class Hosts:
    servers: list[Server]
    key: Path
    known_hosts: Path
    config: Path  # names them host0, host1, ..., which then need no --ssh-option

    @property
    def addresses(self):
        return [server.address for server in self.servers]

    @property
    def ssh_options(self):
        return [f"IdentityFile={self.key}", f"UserKnownHostsFile={self.known_hosts}"]

    def options(self, *numbers):
        chosen = [self.addresses[number] for number in numbers] or self.addresses
        return {"host": chosen, "ssh_option": self.ssh_options}

    def flags(self, *numbers):
        given = self.options(*numbers).items()
        return [f"--{key.replace('_', '-')}={each}" for key, values in given for each in values]


def new_key(path):
    """Its public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


@contextlib.contextmanager
def serving(folder, count=1, environment=None):
    """Their `python3` is the tests' own, unless `environment` has another PATH.

    `folder/authorized_keys` lists the keys that may log in.
    """
    if not SSHD:
        pytest.skip("needs openssh-server")
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # the service would have made it
    folder = Path(folder)
    (folder / "bin").mkdir(parents=True)
    (folder / "authorized_keys").write_text(new_key(folder / "key"))
    inherited = ("TRAINMARK_CACHE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    variables = {name: os.environ[name] for name in inherited if name in os.environ}
    variables |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"} | (environment or {})
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(_server(folder / f"host{n}", variables)) for n in range(count)
        ]
        hosts = Hosts(servers, folder / "key", folder / "known_hosts", folder / "config")
        _configure_client(hosts, folder / "bin" / "ssh")
        stack.enter_context(mock.patch.dict(os.environ, PATH=f"{folder}/bin:{os.environ['PATH']}"))
        yield hosts


def _configure_client(hosts, wrapper):
    hosts.known_hosts.write_text(
        "".join(f"[127.0.0.1]:{server.port} {server.public_key}" for server in hosts.servers)
    )
    aliases = [
        f"Host host{number}\nHostName 127.0.0.1\nPort {server.port}\n"
        + "".join(f"{option}\n" for option in hosts.ssh_options)
        for number, server in enumerate(hosts.servers)
    ]
    hosts.config.write_text(
        "".join(aliases) + "Host *\nIdentitiesOnly yes\nIdentityAgent none\nIdentityFile none\n"
        "UserKnownHostsFile /dev/null\nGlobalKnownHostsFile /dev/null\n"
        "KexAlgorithms curve25519-sha256\n"  # the default takes five times as long
    )
    command = shlex.join([shutil.which("ssh"), "-F", str(hosts.config)])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)


@contextlib.contextmanager
def _server(home, variables):
    home.mkdir()
    public_key = new_key(home / "host_key")
    (home / ".profile").touch()
    (home / "banner").write_text("Authorised use only.\n")
    assignments = " ".join(
        f'"{name}={value}"' for name, value in ({"HOME": home} | variables).items()
    )
    # Bound but not listening, it keeps the port for sshd.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        (home / "sshd_config").write_text(
            f"""
            ListenAddress 127.0.0.1:{port}
            HostKey {home}/host_key
            AuthorizedKeysFile {home.parent}/authorized_keys
            Banner {home}/banner
            SetEnv {assignments}
            ForceCommand cd && . ./.profile && eval "$SSH_ORIGINAL_COMMAND"
            PidFile none
            StrictModes no
            UsePAM no
            PermitUserRC no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            """
        )
        log = home / "sshd.log"
        log.touch()
        command = [SSHD, "-D", "-f", home / "sshd_config", "-E", log]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            server = Server(process, port, home, public_key)
            try:
                wait_until(lambda: "listening" in log.read_text() or process.poll() is not None)
                assert process.poll() is None, log.read_text()
                yield server
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for session in server.sessions():
                        with contextlib.suppress(psutil.NoSuchProcess):
                            session.kill()
                process.kill()
