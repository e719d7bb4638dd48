"""The example in docs/sync.md runs as printed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.forwarders import forwarder_uri


def test_two_copies_of_the_example_hear_each_other():
    manual = (Path(__file__).parents[2] / "docs" / "sync.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    with forwarder_uri() as uri:
        members = [
            subprocess.Popen([sys.executable, "-u", "-c", example, uri, own], stdout=subprocess.PIPE, text=True)
            for own in ("/left", "/right")
        ]
        try:
            assert [member.stdout.readline().split()[0] for member in members] == ["/right", "/left"]
        finally:
            for member in members:
                member.kill()
                member.communicate()
