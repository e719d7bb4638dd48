"""Writing sites in tests, and reading their units by the rules of systemd.syntax(7) and systemd.service(5)."""

import re
import textwrap
from pathlib import Path

import pytest

from iceflow.cli.commands.node import node
from iceflow.model.errors import ConfigError
from iceflow.site.description import read_site
from iceflow.site.writing import write_site

LINE = """\
target: word-count
params: {input: /srv/book.txt}
hosts:
  a: {address: 192.0.2.1}
  b: {address: 192.0.2.2}
  c: {address: 192.0.2.3}
links:
  - [a, b]
  - [b, c]
"""
AWKWARD = """ two  words 'single' "double" %h %% $HOME ${HOME} $$ `id` $(id) \\n \\ ; # é\u2028\t\nUser=nobody\\"""


def write(text, *, renew=False):
    """Write site.yaml and its directory `out`, both in the working directory. Return what the command would say."""
    Path("site.yaml").write_text(textwrap.dedent(text))
    return write_site(read_site(Path("site.yaml"), node), Path("out"), renew=renew)


def refusal(text, **options):
    """The message for a site that is refused, which must leave `out` as it was."""
    before = contents("out")
    with pytest.raises(ConfigError) as refused:
        write(text, **options)
    assert contents("out") == before
    return str(refused.value)


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


class Unit:
    """A unit's settings, on a host whose file system begins at `root`."""

    def __init__(self, path, root=""):
        lines = [line for line in Path(path).read_text().replace("\\\n", " ").split("\n") if line[:1] not in "#["]
        self.settings = dict(line.split("=", 1) for line in lines)
        assert len(self.settings) == len(lines), "a setting is given twice"
        self._specifiers = {"%%": "%", "%E": f"{root}/etc", "%S": f"{root}/var/lib", "%t": f"{root}/run"}

    def expand(self, text):
        return re.sub("%.", lambda match: self._specifiers[match[0]], text)

    def command(self, key="ExecStart", environment=None):
        words = []
        for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', self.settings[key].removeprefix("+")):
            raw = re.sub(rb"\\x(..)", lambda match: bytes.fromhex(match[1].decode()), (quoted or bare).encode())
            word = self.expand(raw.decode())
            if re.fullmatch(r"\$\w+", word):
                words += (environment or {}).get(word[1:], "").split()
            else:
                words.append(re.sub(r"\$\$|\$\{\w+\}", lambda match: "$" if match[0] == "$$" else "", word))
        return words


def options_of(host):
    """What the daemon makes of the command in a host's unit, but with the directory's own file of parameters."""
    (unit,) = Path("out/hosts", host).glob("iceflow-*.service")
    arguments = [*Unit(unit).command()[1:], f"--param-file={unit.parent}/params.yaml"]
    return node.make_context("iceflow-node", arguments).params
