"""What only real Mini-NDN can show. These are skipped where it is not installed."""

import os
import sys
import tempfile
import uuid
from collections import Counter
from pathlib import Path

from iceflow.testbed.backends import mini_ndn
from tests.support.runs import ROOT, counts_in
from tests.testbed.support import require

TEXT = ROOT / "apps/demo.txt"

# The manual's script, but for its first lines, which keep it from changing the machine.
PREAMBLE = """
import sys
from mininet.net import Mininet
Mininet.inited = True

sys.path.insert(0, sys.argv.pop())
"""
CONFIG = """
log { default_level WARN }
tables { cs_max_packets 1 }
face_system { unix { path WORK/nfd.sock } udp { mcast no } }
authorizations { authorize { certfile any privileges { faces "" fib "" strategy-choice "" } } }
rib { localhost_security { trust-anchor { type any } } }
"""


def test_word_counts_are_exact_with_routes_from_nlsr(shell):
    require("minindn", routing="nlsr")
    run = shell.iceflow("testbed", "run", "chain", "word-count", "-p", f"input={TEXT}", "--routing=nlsr").finish()
    assert counts_in(run.out) == Counter(TEXT.read_text().split())


def test_the_manuals_own_mini_ndn_script_counts_words(shell):
    require("minindn")
    script = (ROOT / "docs/testbed.md").read_text().rpartition("```python\n")[2].partition("```")[0]
    hosts = [f"{letter}{uuid.uuid4().hex[:4]}" for letter in "ab"]  # Mini-NDN may put their sockets in /run
    topology = shell.write("two.conf", "[nodes]\n{0}: _\n{1}: _\n[links]\n{0}:{1} bw=20\n".format(*hosts))
    shell.write("book.txt", TEXT.read_text())
    with tempfile.TemporaryDirectory(dir="/tmp") as work:
        for host in hosts:
            Path(work, host).mkdir()
            Path(work, host, "nfd.conf").write_text(CONFIG.replace("WORK", work))
        command = [mini_ndn.find_python(), shell.write("own.py", PREAMBLE + script), topology, "--work-dir", work, ROOT]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        run = shell.start(*command, env={"HOME": work, "PATH": path}).finish()
    assert counts_in(run.out) == Counter(TEXT.read_text().split())
