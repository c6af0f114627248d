"""Finds the address at which the other ranks reach this one.

The hostname's address would not do: on Debian and Ubuntu it is a loopback one.
"""

import fcntl
import ipaddress
import itertools
import os
import socket
from pathlib import Path
from typing import Any

_SIOCGIFADDR = 0x8915
# Reserved for documentation, so only the default route leads there.
ANYWHERE = "203.0.113.1"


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


def is_loopback(address: str) -> bool:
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


def identity() -> str:
    """What the processes that share a loopback interface have in common."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}-{os.stat('/proc/self/ns/net').st_ino}"


def named_interfaces() -> str:
    """With commas between. A job that needs the choice has made it for gloo already."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").strip(",")


def public_address(own: str, target: str) -> str:
    """On the master's own machine its name may lead to loopback, and a job may have no master."""
    if not target or not is_loopback(own):
        return own
    named = map(_interface_address, named_interfaces().split(","))
    others = (_interface_address(name) for _, name in socket.if_nameindex())
    found = filter(None, itertools.chain(named, [_route_to(target)], others))
    return next((address for address in found if not is_loopback(address)), own)
