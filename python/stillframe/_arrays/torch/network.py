"""Finds the address at which the other ranks reach this one, and connects a gloo group by it.

Gloo itself takes the hostname's address, which on Debian and Ubuntu is a loopback one.
"""

import fcntl
import ipaddress
import itertools
import os
import socket
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as distributed

from stillframe._binding.errors import RanksError

# A round may be started long before the slowest rank comes, so only waiting for one is limited.
_GLOO_TIMEOUT = timedelta(days=7)
_LOOK_SECONDS = 0.1
_SIOCGIFADDR = 0x8915
# Reserved for documentation, so only the default route leads there.
_ANYWHERE = "203.0.113.1"


def _route_to(host: str) -> str | None:
    """The address of this machine that leads there. Connecting a UDP socket sends nothing."""
    try:
        routes = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in sorted(routes, key=lambda route: route[0]):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_toward_master(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    hosts = (getattr(store, "host", None), os.environ.get("MASTER_ADDR"), socket.gethostname())
    return next(filter(None, map(_route_to, filter(None, hosts))), "127.0.0.1")


def _interface_address(name: str) -> str | None:
    try:
        with socket.socket() as probe:
            request = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
    except OSError:
        return None
    return socket.inet_ntoa(request[20:24])


def place_of(address: str) -> str:
    """With what the processes that share a loopback interface have in common."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{address} {boot}-{os.stat('/proc/self/ns/net').st_ino}"


def way_out(places: list[str]) -> str:
    """An address that ranks on loopback are to find a route to, or "" if loopback serves all."""
    addresses, networks = zip(*(place.split() for place in places), strict=True)
    elsewhere = _ANYWHERE if len(set(networks)) > 1 else ""
    return next((address for address in addresses if not _is_loopback(address)), elsewhere)


def public_address(own: str, target: str) -> str:
    """On the master's own machine its name may lead to loopback, and a job may have no master."""
    if not target or not _is_loopback(own):
        return own
    named = map(_interface_address, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    others = (_interface_address(name) for _, name in socket.if_nameindex())
    found = filter(None, itertools.chain(named, [_route_to(target)], others))
    return next((address for address in found if not _is_loopback(address)), own)


def connect(store: Any, rank: int, ranks: int, address: str, timeout_seconds: int) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "")
    outcome: list[Any] = []

    def construct() -> None:
        try:
            options = gloo._Options()
            options._timeout = timedelta(seconds=timeout_seconds)
            named = [gloo.create_device(interface=name) for name in interfaces.split(",") if name]
            options._devices = named or [gloo.create_device(hostname=address)]
            group = gloo(store, rank, ranks, options)
            group._set_default_timeout(_GLOO_TIMEOUT)
            outcome.append(group)
        except RuntimeError as error:
            outcome.append(str(error).splitlines()[0])

    # Gloo tries for several times its timeout, and does not heed Ctrl-C meanwhile.
    thread = threading.Thread(target=construct, daemon=True)
    thread.start()
    for _ in range(round(timeout_seconds / _LOOK_SECONDS)):
        thread.join(_LOOK_SECONDS)
        if not thread.is_alive():
            break
    if outcome and not isinstance(outcome[0], str):
        return outcome[0]
    cause = outcome[0] if outcome else f"no answer within {timeout_seconds} s"
    raise RanksError(
        f"rank {rank} cannot connect to the other ranks from {interfaces or address} "
        f"({cause:.300}). Set GLOO_SOCKET_IFNAME to an interface that leads to their machines, and "
        "open the firewall between them"
    )
