"""Where a crawl may go: to the hosts that it was given, and to no other private address.

Addresses are checked as a socket is opened, after the DNS lookup, so neither an unusual spelling
of an address nor DNS rebinding gets around the check.
"""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from msgspec import Struct
from yarl import URL

from rollouts.base.errors import InputError

_WEB_PORTS = (80, 443)
_HOLD_IPV4 = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"), IPv6Network("::/96"))

Place = tuple[str, int]


class Scope(Struct, frozen=True):
    hosts: frozenset[Place] = frozenset()
    """The hosts that may be crawled. If empty, a search may lead to any public host."""
    named: frozenset[Place] = frozenset()
    """The addresses that `hosts` resolved to when the crawl began. They may be private."""
    loopback: frozenset[str] = frozenset()
    """The hosts that resolve to this machine."""

    def holds(self, url: str) -> bool:
        parts = URL(url, encoded=True)
        return not self.hosts or (parts.raw_host, parts.port) in self.hosts

    def permits(self, address: str, port: int) -> bool:
        return (address, port) in self.named or is_public(address)

    def is_loopback(self, url: str) -> bool:
        return URL(url, encoded=True).raw_host in self.loopback


def scope_of(seeds: Sequence[str]) -> Scope:
    hosts, named, loopback = set[Place](), set[Place](), set[str]()
    for seed in seeds:
        url = URL(seed, encoded=True)
        host, ports = str(url.raw_host), _WEB_PORTS if url.is_default_port() else (url.port or 0,)
        try:
            addresses = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
        except (OSError, UnicodeError) as error:
            raise InputError(f"{seed}: its host is unknown ({error}). Check the URL.") from error
        hosts |= {(host, port) for port in ports}
        named |= {(address, port) for address in addresses for port in ports}
        if all(ip_address(each).is_loopback for each in addresses):
            loopback.add(host)
    return Scope(frozenset(hosts), frozenset(named), frozenset(loopback))


def is_public(address: str) -> bool:
    """Whether an IP address is public. Unusual spellings, such as 2130706433, never are."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        if any(ip in network for network in _HOLD_IPV4):
            return is_public(str(IPv4Address(int(ip) % 2**32)))
        if ip.sixtofour or ip.teredo or ip.is_site_local or ip.is_reserved:
            return False
    return ip.is_global and not ip.is_multicast
