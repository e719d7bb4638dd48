"""Reads and checks topology files, in Mini-NDN's format."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from iceflow.model.errors import ConfigError, nearest
from iceflow.testbed.links.paths import FaceSpec, LinkSpec, faces_between, routes_to

_SECTIONS = ("nodes", "switches", "links", "faces")
_WIRELESS_SECTIONS = ("[stations]", "[cars]", "[accesspoints]", "[adhocnetwork]", "[mobility]", "[wmediumd]")
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,31}")  # safe as a file name and in Mini-NDN's shell commands
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "us": 1e-6, "usec": 1e-6}
_LONGEST_DELAY = 3600.0


@dataclass(frozen=True)
class Topology:
    """The hosts, switches and links of a network, in the file's order and with names in lower case.

    Every host can reach every other over `faces`.
    """

    name: str
    hosts: Mapping[str, Mapping[str, str]]  # each with its options
    switches: tuple[str, ...]
    links: tuple[LinkSpec, ...]
    faces: tuple[FaceSpec, ...]

    @classmethod
    def load(cls, source: str | PathLike[str]) -> "Topology":
        """Read a topology file, or the bundled topology with the name `source`."""
        bundled, name = bundled_topologies(), str(source)
        path = bundled.get(name, Path(source))
        try:
            return cls.parse(path.read_text("utf-8-sig"), name)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{name}:{line}: this is not UTF-8 text; name a topology file") from None
        except OSError as error:
            if path.name == name and not path.suffix:
                raise ConfigError(f"there is no bundled topology or file {name!r}; {nearest(name, bundled)}") from None
            raise ConfigError(f"the topology {name} cannot be read: {error.strerror}") from None

    @classmethod
    def parse(cls, text: str, name: str = "topology") -> "Topology":
        """Parse the text of a topology file. A mistake raises a `ConfigError` that starts with `name` and the line."""
        return _TopologyParser(name).parse(text)

    def host(self, name: str) -> str:
        """Return the lower-case name of a host, or raise `ConfigError` if there is no such host."""
        if name.lower() in self.switches:
            raise ConfigError(f"{name!r} is a switch in {self.name}, and nothing runs on it; name a host")
        if name.lower() not in self.hosts:
            raise ConfigError(f"there is no host {name!r} in {self.name}; {nearest(name.lower(), self.hosts)}")
        return name.lower()

    def link(self, name: str) -> LinkSpec:
        """Return the link `a:b`, whichever end is named first."""
        ends = sorted(name.lower().split(":"))
        for link in self.links:
            if sorted((link.a, link.b)) == ends:
                return link
        known = [link.name for link in self.links]
        raise ConfigError(f"there is no link {name!r} in {self.name}; {nearest(name.lower(), known)}")


def bundled_topologies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("topologies").glob("*.conf"))}


def parse_seconds(text: str) -> float | None:
    """Return a time such as `10ms` in seconds, or None if the text is not a time."""
    match = re.fullmatch(_NUMBER + "([a-z]+)", text)
    return float(match[1]) * _SECONDS[match[2]] if match and match[2] in _SECONDS else None


@dataclass
class _TopologyParser:
    """Parses one file. `line` follows the line that is being read, so that errors can name it."""

    name: str
    line: int = 1
    lines: dict[str, int] = field(default_factory=dict)  # where each host and switch is declared

    def parse(self, text: str) -> Topology:
        sections = self._sections(text)
        hosts = {self._declare(key): self._options(words) for key, words in self._walk(sections["nodes"])}
        switches = tuple(self._declare(key) for key, _ in self._walk(sections["switches"]))
        if not hosts:
            raise self._error("there are no hosts; list them under [nodes], one a line, as in `a: _`")
        links = tuple(LinkSpec(a, b, **self._qualities(options)) for a, b, options in self._pairs(sections["links"]))
        faces = faces_between(hosts, links)
        if sections["faces"]:
            faces = [self._face(a, b, options, faces) for a, b, options in self._pairs(sections["faces"])]
        first = next(iter(hosts))
        reached = routes_to(first, faces)
        for host in hosts:
            if host != first and host not in reached:
                self.line = self.lines[host]
                missing = "face" if sections["faces"] else "link"
                raise self._error(f"host {host!r} is not connected to {first!r}; add a {missing}, or remove the host")
        return Topology(self.name, hosts, switches, links, tuple(faces))

    def _error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.name}:{self.line}: {message}")

    def _sections(self, text: str) -> dict[str, dict[int, list[str]]]:
        sections: dict[str, dict[int, list[str]]] = {name: {} for name in _SECTIONS}
        current = None
        for number, line in enumerate(text.split("\n"), 1):
            words = re.split(r"(?:^|\s)[#;]", line)[0].split()
            if not words:
                continue
            self.line = number
            if words[0].startswith("["):
                heading = " ".join(words)
                if heading.lower() in _WIRELESS_SECTIONS:
                    raise self._error(
                        f"{heading} belongs to a Wi-Fi topology, and the testbed emulates only wired links; list the "
                        f"hosts under [nodes], and stand in for each radio link with one such as "
                        f"`a:b bw=20 delay=5ms loss=2` under [links]"
                    )
                current = sections.get(heading[1:-1]) if heading.endswith("]") else None
                if current is None:
                    raise self._error(f"{heading!r} is not a section; {nearest(heading, map('[{}]'.format, sections))}")
            elif current is None:
                raise self._error("this line is in no section; start the file with [nodes]")
            else:
                current[number] = words
        return sections

    def _walk(self, section: Mapping[int, list[str]]) -> Iterator[tuple[str, list[str]]]:
        for number, words in section.items():
            self.line = number
            yield words[0].lower(), words[1:]

    def _declare(self, key: str) -> str:
        name = key.removesuffix("_").removesuffix(":") if key.endswith((":", ":_")) else key
        if not _NAME.fullmatch(name):
            raise self._error(
                f"{name!r} is not a name; use up to 32 letters, digits, '-', '_' and '.', starting with a letter or a "
                f"digit, as in `a: _`. Links go under [links]"
            )
        if name in self.lines:
            raise self._error(f"{name!r} is declared on line {self.lines[name]} already; rename or remove one")
        self.lines[name] = self.line
        return name

    def _options(self, words: list[str]) -> dict[str, str]:
        options: dict[str, str] = {}
        for word in words:
            key, _, value = word.partition("=")
            if word == "_":
                continue
            if not key or not value:
                raise self._error(f"{word!r} is not KEY=VALUE; write an option without spaces, as in delay=10ms")
            if key in options:
                raise self._error(f"{key} is given twice; remove one")
            options[key] = value
        return options

    def _pairs(self, section: Mapping[int, list[str]]) -> Iterator[tuple[str, str, dict[str, str]]]:
        seen: dict[frozenset[str], int] = {}
        for key, words in self._walk(section):
            ends = key.split(":")
            if len(ends) != 2 or not all(ends):
                raise self._error(f"{key!r} does not name two ends; write them as in `a:b delay=10ms`")
            for end in ends:
                if end not in self.lines:
                    raise self._error(f"there is no host or switch {end!r}; {nearest(end, self.lines)}")
            if ends[0] == ends[1]:
                raise self._error(f"{key} joins {ends[0]!r} to itself; name two different ends")
            if (first := seen.setdefault(frozenset(ends), self.line)) != self.line:
                raise self._error(f"{ends[0]!r} and {ends[1]!r} are joined on line {first} already; remove one line")
            yield ends[0], ends[1], self._options(words)

    def _qualities(self, options: Mapping[str, str]) -> dict[str, Any]:
        qualities: dict[str, Any] = {}
        for key, text in options.items():
            if key in ("delay", "jitter"):
                qualities[key] = 0.0 if text == "0" else parse_seconds(text)
                if qualities[key] is None or qualities[key] > _LONGEST_DELAY:
                    raise self._error(f"{key}={text} is not a time of up to an hour; write it as in {key}=10ms")
            elif key == "bw":
                qualities[key] = self._number(key, text, 0.001, math.inf, "a number of Mbit/s from 0.001, as in bw=20")
            elif key == "loss":
                qualities[key] = self._number(key, text, 0, 100, "a percentage from 0 to 100, as in loss=0.5")
            elif key == "max_queue_size":
                if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
                    raise self._error(f"{key}={text} is not a number of packets from 1, as in {key}=100")
                qualities[key] = int(text)
            else:
                valid = ("bw", "delay", "jitter", "loss", "max_queue_size")
                raise self._error(f"a link has no option {key!r}; {nearest(key, valid)}")
        return qualities

    def _number(self, key: str, text: str, least: float, most: float, wanted: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not (least <= number <= most and math.isfinite(number)):
            raise self._error(f"{key}={text} is not {wanted}")
        return number

    def _face(self, a: str, b: str, options: Mapping[str, str], possible: list[FaceSpec]) -> FaceSpec:
        face = next((face for face in possible if {face.a, face.b} == {a, b}), None)
        if face is None:
            raise self._error(f"{a!r} and {b!r} are not hosts that a link or switches join, so they can have no face")
        for key in options.keys() - {"cost"}:
            raise self._error(f"a face has no option {key!r}; its only one is cost")
        if "cost" in options:
            return face._replace(cost=self._number("cost", options["cost"], 0, math.inf, "a number, as in cost=10"))
        return face
