"""Hosts in network namespaces run from what `iceflow site` wrote. The tests give them addresses, and play systemd."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest

from iceflow.testbed.backends import namespaces, nfd
from tests.site.sites import AWKWARD, Unit
from tests.support.daemons import ICEFLOW, Squares, hosts
from tests.support.runs import ROOT, counts_in, wait_until

pytestmark = pytest.mark.skipif(bool(why := namespaces.obstacle()), reason=f"no network namespaces: {why}")
needs_nfd = pytest.mark.skipif(bool(nfd.missing()), reason=nfd.missing() or "")

SETTINGS = f"user: root\nprogram: {json.dumps(sysconfig.get_path('scripts') + '/iceflow-node')}\n"
# Each link is a network of its own, and no host routes IP. So only NDN can join a and c.
LINKS = """\
links:
  - {a: 10.0.1.1, b: 10.0.1.2}
  - {b: 10.0.2.1, c: 10.0.2.2}
"""
WORD_COUNT = """\
target: word-count
params: {input: book.txt, output: counts.tsv}
options: {until-done: true}
hosts:
  a: {actors: [text-to-lines]}
  b: {actors: [lines-to-words]}
  c: {actors: [word-count, collect-results]}
"""


class Host:
    """A network namespace, and a directory that stands for its file system."""

    def __init__(self, name, shell, cleanup):
        self.name, self._shell = name, shell
        self.root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for its sockets
        self.namespace = namespaces.create()
        cleanup.callback(os.close, self.namespace)
        self.nfd_socket = self.root / "nfd.sock"
        self.ip("link set lo up")

    def start(self, *command, env=None):
        with namespaces.entered(self.namespace):
            return self._shell.start(*command, env={"NDN_CLIENT_TRANSPORT": f"unix://{self.nfd_socket}", **(env or {})})

    def ip(self, command):
        with namespaces.entered(self.namespace):
            subprocess.run([namespaces.find_ip(), *command.split()], check=True)

    def install(self, *arguments):
        self.start("sh", f"out/hosts/{self.name}/install.sh", *arguments, env={"DESTDIR": str(self.root)}).finish()

    def unit(self, name):
        return Unit(self.root / f"etc/systemd/system/{name}.service", self.root)

    def start_unit(self, name):
        unit = self.unit(name)
        for parent, setting in (("%S", "StateDirectory"), ("%t", "RuntimeDirectory")):
            Path(unit.expand(parent), unit.settings[setting]).mkdir(parents=True, exist_ok=True)
        file = Path(unit.expand(unit.settings["EnvironmentFile"].removeprefix("-")))
        variables = dict(line.split("=", 1) for line in file.read_text().splitlines()) if file.exists() else {}
        directory = unit.expand(unit.settings["WorkingDirectory"])
        process = self.start("env", "-C", directory, *unit.command("ExecStart", variables), env=variables)
        self.start(*unit.command("ExecStartPost")).finish()
        return process


@pytest.fixture
def network(shell):
    """Hosts a, b, c and d in a line."""
    with contextlib.ExitStack() as cleanup:
        line = [Host(name, shell, cleanup) for name in "abcd"]
        for number, (left, right) in enumerate(pairwise(line), 1):
            left.ip(f"link add right type veth peer name left netns /proc/{os.getpid()}/fd/{right.namespace}")
            for end, (host, device) in enumerate([(left, "right"), (right, "left")], 1):
                host.ip(f"address add 10.0.{number}.{end}/24 dev {device}")
                host.ip(f"link set {device} up")
        cleanup.callback(shell.close)
        yield line


def write_site(shell, text, *options):
    shell.write("site.yaml", SETTINGS + text)
    return shell.iceflow("site", "site.yaml", "--out", "out", *options).finish().err


def count_words(a, b, c):
    (a.root / "var/lib/iceflow/word-count").mkdir(parents=True)
    (a.root / "var/lib/iceflow/word-count/book.txt").write_text("to be or not to be\n" * 1000)
    for node in [host.start_unit("iceflow-word-count") for host in (c, b, a)]:
        node.finish()
    counts = counts_in((c.root / "var/lib/iceflow/word-count/counts.tsv").read_text())
    assert counts == {"to": 2000, "be": 2000, "or": 1000, "not": 1000}


def test_three_hosts_in_a_line_count_words(shell, network):
    write_site(shell, WORD_COUNT + LINKS)
    for host in network[:3]:
        host.install()
    count_words(*network[:3])


def test_a_running_site_renews_its_keys_gains_a_host_and_retires_another(shell, network):
    a, b, c, d = network
    flow = Squares(shell.directory / AWKWARD, None)
    shutil.copy(ROOT / "tests/node/squares.py", "squares.py")
    site = f"target: squares.py\nparams: {{directory: {json.dumps(str(flow.directory))}}}\nhosts:\n"
    first = "  a: {actors: [square]}\n  b: {actors: []}\n  c: {actors: [read, write], address: 10.0.3.1}\n"
    write_site(shell, site + first + LINKS)
    nodes = {}
    for host in (a, b, c):
        host.install()
        nodes[host] = host.start_unit("iceflow-squares")
    flow.allow(100)
    flow.writes(100)

    write_site(shell, site + first + LINKS, "--renew")
    for host in nodes:
        host.install("--keys")
    wait_until(lambda: all("took up the renewed key" in node.err for node in nodes.values()))
    flow.allow(200)
    flow.writes(200)

    def status():
        asking = c.start(*ICEFLOW, "status", "/squares", "--json", "--keys", "out/admin/keys", "--forwarder", at_b)
        report = json.loads(asking.out) if asking.popen.wait() == 0 else {"nodes": {}}
        return report["nodes"].get("d", {}).get("alive") and report

    at_b, with_d = "tcp://10.0.2.1:6363", site + first + "  d: {spare: true}\n" + LINKS + "  - [c, d]\n"
    assert re.findall(r"hosts/.: (\w+)", write_site(shell, with_d)) == ["unchanged"] * 3 + ["new"]
    d.install()
    (once := d.root / "run/iceflow-squares.once").parent.mkdir()
    once.write_text("ICEFLOW_ONCE=--label once\n")
    d.start_unit("iceflow-squares")
    assert wait_until(status)["nodes"]["d"]["labels"] == ["once"] and not once.exists()

    (revoke,) = re.findall("`(iceflow revoke .*) URI`", write_site(shell, re.sub(r".*\ba: .*\n", "", with_d)))
    c.start(*ICEFLOW, *shlex.split(revoke)[1:], at_b).finish()
    assert "revoked" in nodes[a].finish(1).err
    assert "revoked" in a.start_unit("iceflow-squares").finish(2).err  # after which its unit starts it no more
    flow.allow(300)
    flow.writes(300)
    assert hosts(wait_until(status))["square/1"] == "d"


def start_nfd(host, app="word-count"):
    unit = host.unit(f"nfd-routes-{app}")
    variables = dict(assignment.split("=") for assignment in unit.settings["Environment"].split())
    config = nfd.CONFIG.format(level="WARN", cache_packets=1000, socket=host.nfd_socket, port=6363, mtu=8800)
    (host.root / "nfd.conf").write_text(config)
    host.start("nfd", "--config", host.root / "nfd.conf", env=variables)
    wait_until(lambda: host.start(*unit.command(), env=variables).popen.wait() == 0)
    host.start(*unit.command(), env=variables).finish()  # it does no harm to repeat the commands


def start_embedded_forwarder(host):
    """Stand in for NFD, with the same routes and strategy."""
    batch = Path(host.unit("nfd-routes-word-count").command()[-1]).read_text()
    options = [f"--route={name}={face}" for name, face in re.findall(r"route add prefix (\S+) nexthop (\S+)", batch)]
    options += [f"--multicast={name}" for name in re.findall(r"strategy set prefix (\S+) .*/multicast", batch)]
    host.start(*ICEFLOW, "forwarder", f"--listen=unix://{host.nfd_socket}", "--listen=udp://0.0.0.0:6363", *options)


@pytest.mark.parametrize(
    "start_forwarder",
    [
        start_embedded_forwarder,
        pytest.param(start_nfd, marks=needs_nfd),
    ],
)
def test_the_routes_for_nfd_join_three_hosts_in_a_line(shell, network, start_forwarder):
    write_site(shell, WORD_COUNT + LINKS + "forwarder: nfd")
    for host in network[:3]:
        host.install()
        start_forwarder(host)
    count_words(*network[:3])


@needs_nfd
def test_a_ring_of_nfds_outlasts_a_broken_link(shell, network):
    a, b, c, _ = network
    a.ip(f"link add across type veth peer name across netns /proc/{os.getpid()}/fd/{c.namespace}")
    for end, host in enumerate((a, c), 1):
        host.ip(f"address add 10.0.9.{end}/24 dev across")
        host.ip("link set across up")
    flow = Squares(shell.directory / "flow", None)
    shutil.copy(ROOT / "tests/node/squares.py", "squares.py")
    site = f"target: squares.py\nparams: {{directory: {json.dumps(str(flow.directory))}}}\nforwarder: nfd\n"
    site += "hosts: {a: {actors: [square]}, b: {actors: []}, c: {actors: [read, write]}}\n"
    write_site(shell, site + LINKS + "  - {a: 10.0.9.1, c: 10.0.9.2}\n")
    for host in (a, b, c):
        host.install()
        start_nfd(host, "squares")
        host.start_unit("iceflow-squares")
    flow.allow(100_000)
    flow.writes(100_000)
    a.ip("link set across down")
    flow.allow(200_000)
    flow.writes(200_000)
    c.start(*ICEFLOW, "status", "/squares", "--keys", "out/admin/keys").finish()
