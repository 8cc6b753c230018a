"""The address at which a job's hosts find each other, and the interface that its ranks use."""

import contextlib
import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil

from trainmark.core.errors import UsageError
from trainmark.spec.distributed import FILE_RENDEZVOUS
from trainmark.spec.plan import Plan

Exchange = Callable[[Any], list[Any]]  # gives what every host said, once all have spoken

_PROBE_SECONDS = 3.0


@contextlib.contextmanager
def agreed_rendezvous(plan: Plan, exchange: Exchange) -> Iterator[str]:
    """It waits for every host, so one that takes long to prepare uses up no --peer-timeout."""
    addresses = exchange(None if plan.host_rank else local_addresses())[0]
    if plan.rendezvous:
        yield plan.rendezvous
        return
    for address in addresses:
        with socket.socket(_family(address)) as holder:
            if plan.host_rank == 0:
                port, reached = _offer(holder, address, exchange)
            else:
                port, token = exchange(None)[0]
                reached = exchange(_is_reachable(address, port, token))
            if all(reached):
                yield f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
                return
    raise UsageError(
        f"The other hosts reach {plan.hosts[0]} at none of its addresses ({', '.join(addresses)}). "
        "Open the ports between the hosts, or name an address with --rendezvous HOST:PORT."
    )


def local_addresses() -> list[str]:
    """Private addresses first, and of those the one at which ssh arrived."""
    arrived = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    stats = psutil.net_if_stats()
    own = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and name in stats and stats[name].isup
    ]
    own.sort(key=lambda a: (a.is_global, str(a) not in arrived, a.is_loopback, a.version))
    return [str(address) for address in own if not address.is_link_local]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _offer(holder: socket.socket, address: str, exchange: Exchange) -> tuple[int, list[bool]]:
    # While it is bound, the system gives the port to nobody else. It does not listen, so the
    # probe and then the worker can.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    port, token = holder.getsockname()[1], secrets.token_hex(8)

    def send_token() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.sendall(token.encode())

    with socket.create_server((address, port), family=holder.family) as listener:
        threading.Thread(target=send_token, daemon=True).start()
        exchange([port, token])
        reached = exchange(True)
        listener.shutdown(socket.SHUT_RDWR)  # closing would not wake the thread
    return port, reached


def _is_reachable(address: str, port: int, token: str) -> bool:
    """The token shows that it is host 0: a bridge has the same address on every host."""
    try:
        with socket.create_connection((address, port), _PROBE_SECONDS) as connection:
            return connection.recv(len(token)) == token.encode()
    except OSError:
        return False


def interface_variables(plan: Plan, inherited: Mapping[str, str]) -> dict[str, str]:
    """Left alone, Gloo listens wherever the host's name leads, even for a job on one host."""
    loopback = _interface_with("127.0.0.1")
    address = plan.rendezvous or FILE_RENDEZVOUS
    if plan.hosts_count == 1 or address.startswith(FILE_RENDEZVOUS):
        return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if "GLOO_SOCKET_IFNAME" in inherited:
        return {}
    try:
        family, *_, target = socket.getaddrinfo(*plan.rendezvous_address)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this only looks up the route
            own = probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"There is no route to the rendezvous, {address}: {error}") from None
    return {
        "GLOO_SOCKET_IFNAME": loopback
        if ipaddress.ip_address(own).is_loopback
        else _interface_with(own)
    }


def _interface_with(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise UsageError(f"No network interface has the address {address}. Is it up?")
