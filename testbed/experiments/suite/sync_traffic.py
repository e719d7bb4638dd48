"""Measures the traffic of each member of a sync group, idle and busy, for groups of several sizes.

The members' hosts form a star around one router.
"""

import asyncio
import contextlib
import time
from functools import partial
from typing import Any

from iceflow.model.errors import FlowError
from iceflow.net.packets.name import Name, from_uri
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.protocol.names import app_prefix
from iceflow.stream.session import Session, choose_keys
from iceflow.sync import FullSync
from iceflow.testbed.experiments.lab import APP, Lab, Row
from iceflow.testbed.experiments.traffic.series import delays_ms
from iceflow.testbed.network import Network

DELAY_MS = 5  # from a member to the router

_GROUP = from_uri(f"{APP}/sync/group/v=1")
_PATIENCE_SECONDS = 60.0
_PHASES = {"idle": "nobody publishes", "one": "one publishes each second", "all": "all publish each second"}


def measure(lab: Lab) -> dict[str, Any]:
    rows = [lab.trial(_once, members=members) for members in ([3] if lab.quick else [2, 4, 8, 16, 32])]
    return {"settings": {"delay_ms": DELAY_MS, "seconds": _seconds(lab)}, "rows": rows}


def _seconds(lab: Lab) -> int:
    return 1 if lab.quick else 5


def _once(lab: Lab, members: int) -> Row:
    hosts = [f"m{n + 1}" for n in range(members)]
    with lab.network({f"router:{host}": f"delay={DELAY_MS}ms" for host in hosts}) as network:
        return asyncio.run(_phases(network, hosts, _seconds(lab)))


class _Members:
    """A sync group with a member for each host, which uses that host's keys and forwarder. All run in this process."""

    def __init__(self, network: Network, hosts: list[str], stack: contextlib.ExitStack) -> None:
        self.delays: list[float] = []  # from publishing to another member's learning of it
        self._members: dict[Name, FullSync] = {}
        self._published: dict[Name, list[float]] = {}
        self._known: dict[tuple[Name, Name], int] = {}
        for host in hosts:
            own = from_uri(f"{APP}/node/{host}")
            keys = choose_keys(network.keys(host), False)
            session = stack.enter_context(Session(app_prefix(APP), keys, network.uri(host)))
            member = self._members[own] = FullSync(session.endpoint, session.trust, _GROUP, partial(self._learn, own))
            self._published[own] = []
            registrar = Registrar(session.endpoint)
            registrar.register(own)
            registrar.register(_GROUP, member.refresh)
            stack.callback(registrar.close)
            stack.callback(member.close)

    async def publish(self, publishers: int, seconds: int) -> None:
        """Let `publishers` members each publish once a second, evenly spaced, and wait until all know everything."""
        began = time.monotonic()
        for turn, own in enumerate(list(self._members)[:publishers] * seconds):
            await asyncio.sleep(began + turn / publishers - time.monotonic())
            self._published[own].append(time.monotonic())
            self._members[own].publish(own, len(self._published[own]))
        await asyncio.sleep(began + seconds - time.monotonic())
        while not self._agreed():
            if time.monotonic() > began + seconds + _PATIENCE_SECONDS:
                raise FlowError(f"the {len(self._members)} members do not agree after {_PATIENCE_SECONDS:g} s")
            await asyncio.sleep(0.01)

    def _agreed(self) -> bool:
        published = self._published.items()
        return all(member.latest(own) == len(times) for member in self._members.values() for own, times in published)

    def _learn(self, own: Name, other: Name, number: int) -> None:
        news = self._published[other][self._known.get((own, other), 0) : number]
        self.delays += [time.monotonic() - published for published in news]
        self._known[own, other] = number


async def _phases(network: Network, hosts: list[str], seconds: int) -> Row:
    def carried() -> int:
        return sum(link["bytes"] for link in network.traffic().values())

    row: Row = {"bytes_a_second_a_member": {}, "delay_ms": {}}
    with contextlib.ExitStack() as stack:
        group = _Members(network, hosts, stack)
        await group.publish(len(hosts), 1)  # so that all have joined, and have each other's certificates
        await asyncio.sleep(1)
        for phase, publishers in zip(_PHASES, (0, 1, len(hosts)), strict=True):
            group.delays, before, began = [], carried(), time.monotonic()
            await group.publish(publishers, seconds)
            rate = (carried() - before) / (time.monotonic() - began)
            row["bytes_a_second_a_member"][phase] = round(rate / len(hosts))
            if publishers:
                row["delay_ms"][phase] = delays_ms(group.delays)
    return row


def draw(result: dict[str, Any], figure: Any) -> None:
    rows = result["rows"]
    sizes = [row["members"] for row in rows]
    traffic, delay = figure.subplots(1, 2)
    for number, (phase, label) in enumerate(_PHASES.items()):
        style = {"marker": "o", "markersize": 4, "color": f"C{number}", "label": label}
        traffic.loglog(sizes, [row["bytes_a_second_a_member"][phase] / 1000 for row in rows], **style)
        if phase in rows[0]["delay_ms"]:
            delay.semilogx(sizes, [row["delay_ms"][phase]["median"] for row in rows], **style)
    traffic.set_ylabel("kB a second on a member's link")
    traffic.yaxis.set_major_formatter("{x:g}")
    traffic.legend()
    delay.set(ylabel="median ms until a member knows", ylim=(0, None))
    for axes in (traffic, delay):
        axes.minorticks_off()
        axes.set_xticks(sizes, [str(size) for size in sizes])
        axes.set_xlabel("members")
