"""Checks a cluster before a job does: each host by itself, and then the links between them."""

from __future__ import annotations

import contextlib
import io
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..._launch.function import run
from ..._launch.interfaces import Network, connecting_interfaces
from . import probes
from .checks import Check, cause_of

_MOST_LOGINS_AT_ONCE = 32
_ODD_RATIO = 3
_ODD_DELAY_SECONDS = 1e-3
_FAILURES = OSError, RuntimeError, ValueError

# By the sender and the receiver: the bytes a second, and the seconds of a round trip.
Links = Mapping[tuple[str, str], tuple[float, float]]


def examine(hosts: Sequence[str], **options: Any) -> list[Check]:
    """`options` are for `run`."""
    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        return list(_examine(hosts, {**options, "use_gloo": True}))


def _examine(hosts: Sequence[str], options: Mapping[str, Any]) -> Iterator[Check]:
    def describe(host: str, neighbour: str) -> tuple[dict[str, str], Network]:
        return run(probes.describe, [neighbour], hosts=f"{host}:1", **options)[0]

    with ThreadPoolExecutor(_MOST_LOGINS_AT_ONCE) as threads:
        pairs = zip(hosts, [hosts[-1], *hosts])
        logins = {host: threads.submit(describe, host, before) for host, before in pairs}
    facts = {}
    for host, login in logins.items():
        try:
            facts[host] = login.result()
        except _FAILURES as error:
            fix = (
                "it needs a login with no password, this Python and Ringfuse at the same paths, "
                "and a route back to this host"
            )
            yield Check("login", "failed", f"{host}: {cause_of(error)}", fix)
    if not facts:
        return
    yield Check("login", "ok", ", ".join(facts))
    yield from _compare_versions({host: versions for host, (versions, _) in facts.items()})
    if len(facts) > 1:
        yield _interfaces({host: network for host, (_, network) in facts.items()}, options)
        yield from _measure(list(facts), options)


def _compare_versions(versions: Mapping[str, Mapping[str, str]]) -> Iterator[Check]:
    same = []
    for name in next(iter(versions.values())):
        [(usual, _)] = Counter(each[name] for each in versions.values()).most_common(1)
        if odd := [
            f"{host} has {its[name]}" for host, its in versions.items() if its[name] != usual
        ]:
            detail = f"{name}: {', '.join(odd)}, and the others {usual}"
            yield Check("versions", "failed", detail, f"install the same {name} on every host")
        elif usual != "none":
            same.append(usual if name == "MPI" else f"{name} {usual}")
    yield Check("versions", "ok", f"all have {', '.join(same)}")


def _interfaces(networks: Mapping[str, Network], options: Mapping[str, Any]) -> Check:
    if given := options.get("network_interfaces"):
        names = ", ".join(given)
        if lacking := [
            h for h, (its, _) in networks.items() if not any(n in given for _, n in its)
        ]:
            detail = f"{', '.join(lacking)}: none of {names} is up and has an address"
            return Check("interfaces", "failed", detail, "correct --network-interfaces")
        return Check("interfaces", "ok", f"{names}, as asked")
    hosts_with: dict[str, list[str]] = {}
    for host, chosen in zip(networks, connecting_interfaces(list(networks.values()))):
        hosts_with.setdefault(" and ".join(chosen) or "any", []).append(host)
    detail = "; ".join(f"{names} on {', '.join(hosts)}" for names, hosts in hosts_with.items())
    return Check("interfaces", "ok", detail)


def _measure(hosts: Sequence[str], options: Mapping[str, Any]) -> Iterator[Check]:
    slots = ",".join(f"{host}:1" for host in hosts)
    try:
        results = run(probes.measure, num_proc=len(hosts), hosts=slots, **options)
    except _FAILURES as error:
        fix = "allow TCP between the hosts on all ports, or choose --network-interfaces"
        yield Check("routes", "failed", cause_of(error), fix)
        return
    yield Check("routes", "ok", "every host connected to every other")
    links = {
        (host, hosts[peer]): link
        for host, its in zip(hosts, results)
        for peer, link in sorted(its.items())
    }
    odd = find_odd_hosts(links)
    for host in hosts:
        detail = "; ".join(
            f"to {peer}: {rate * 8e-6:,.0f} Mbit/s, round trip {delay * 1e3:.2f} ms"
            for (sender, peer), (rate, delay) in links.items()
            if sender == host
        )
        if host in odd:
            fix = f"{odd[host]}, and would slow the whole job; check its link, or leave it out"
            yield Check(f"link {host}", "failed", detail, fix)
        else:
            yield Check(f"link {host}", "ok", detail)


def find_odd_hosts(links: Links) -> dict[str, str]:
    """Why each is. A host counts with its better neighbour, so a slow one taints no other."""
    hosts = dict.fromkeys(sender for sender, _ in links)
    if len(hosts) < 3:  # There is no telling which of two is at fault.
        return {}
    delays = {
        host: min(delay for pair, (_, delay) in links.items() if host in pair) for host in hosts
    }
    limit = _ODD_RATIO * statistics.median_low(delays.values()) + _ODD_DELAY_SECONDS
    odd = {host: f"{host} is far from the others" for host in hosts if delays[host] > limit}
    for end, verb in (1, "receives"), (0, "sends"):
        rates = {
            host: max(rate for pair, (rate, _) in links.items() if pair[end] == host)
            for host in hosts
        }
        usual = statistics.median_high(rates.values())
        for host in (host for host in hosts if rates[host] < usual / _ODD_RATIO):
            odd[host] = f"{host} {verb} at {rates[host] / usual:.0%} of the others' rate"
    return odd
