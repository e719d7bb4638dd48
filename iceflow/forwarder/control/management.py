"""The server side of NFD's management protocol, by which applications on this host add routes and read status.

A command is an Interest named `/localhost/nfd/<module>/<verb>/<parameters>`, and is answered with a status code as in
HTTP. Signatures are not checked. A status query is answered with a *dataset*, which may take several segments.
"""

from collections.abc import Callable
from typing import TypeAlias

from iceflow.forwarder.faces import Face
from iceflow.forwarder.pipelines import Pipelines
from iceflow.forwarder.tables.routes import APPLICATION, Route
from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.drops import put_bounded
from iceflow.net.packets.name import SEGMENT, VERSION, Name, generic, segment, split, value_of, version
from iceflow.net.packets.packet import NAME, Interest, make_data
from iceflow.net.packets.tlv import elements, nni, read_nni, tlv
from iceflow.net.transport import commands
from iceflow.net.transport.address import Address, parse_uri

Fields: TypeAlias = dict[int, bytes]  # ControlParameters by TLV type
Reply: TypeAlias = dict[int, bytes | int]

_FACE_ID, _COST, _EXPIRATION, _ORIGIN, _URI, _LOCAL_URI, _PERSISTENCY = 105, 106, 109, 111, 114, 129, 133
_PERMANENT = 2
_PREFIX_COMPONENTS, _PREFIX_BYTES = 32, 1024
_CHOICES = 4096  # when full, a new strategy choice is refused
_PERMANENT_FACES = 256  # when full, a new face is refused
_SEGMENT_BYTES = 8000  # including the query's name; NFD's segments are as large, and some clients read only the first
_SNAPSHOTS = 4  # datasets that are kept so that their later segments can be fetched; when full, the oldest goes


class _CommandRefused(Exception):
    """Ends a command with an error response."""

    def __init__(self, code: int, text: str, body: Reply | None = None) -> None:
        self.response = _response(code, text, body)


class Management:
    """Runs the commands and answers the status queries of one forwarder."""

    def __init__(self, forwarder: Pipelines) -> None:
        self.dial: Callable[[Address], Face] | None = None  # makes a permanent face; set by the owner of the sockets
        self._forwarder = forwarder
        self._snapshots: dict[Name, dict[Name, bytes]] = {}
        self._version = 0
        self._commands: dict[bytes, Callable[[Face, Fields], Reply]] = {
            b"rib/register": self._register,
            b"rib/unregister": self._unregister,
            b"strategy-choice/set": self._set_strategy,
            b"strategy-choice/unset": self._unset_strategy,
            b"faces/create": self._create_face,
            b"faces/destroy": self._destroy_face,
        }

    def on_interest(self, face: Face, interest: Interest, token: bytes | None) -> None:
        parts = split(interest.name[len(commands.MANAGEMENT) :])
        verb = b"/".join(value_of(part) for part in parts[:2])
        if verb in self._commands:
            reply: bytes | None = make_data(interest.name, self._run(self._commands[verb], face, parts[2:]))
        else:
            reply = self._dataset(interest, verb.decode(errors="replace"), parts[2:])
        if reply is not None:
            face.send_data(reply, token, self._forwarder.clock.now())

    def _run(self, command: Callable[[Face, Fields], Reply], face: Face, arguments: list[Name]) -> bytes:
        try:
            fields = _field(dict(elements(value_of(arguments[0]))) if arguments else {}, commands.CONTROL_PARAMETERS)
            return _response(200, "OK", command(face, dict(elements(fields))))
        except Malformed as error:
            return _response(400, f"Malformed command: {error}")
        except _CommandRefused as refusal:
            return refusal.response

    def _dataset(self, interest: Interest, verb: str, arguments: list[Name]) -> bytes | None:
        """Return the requested segment of a dataset, or None if the Interest gets no answer."""
        name = interest.name
        for base, segments in self._snapshots.items():
            if name.startswith(base):
                return segments.get(name[len(base) :] or segment(0))
        if arguments and arguments[-1][0] in (VERSION, SEGMENT):  # it asks for a snapshot that is no longer kept
            return None
        from iceflow.forwarder.control.datasets import encode  # slow to import, and seldom needed

        content = encode(self._forwarder, verb, arguments)
        if content is None:
            return make_data(name, _response(501, "Not supported"))
        if not interest.can_be_prefix:
            return None
        self._version = max(self._version + 1, int(self._forwarder.clock.wall() * 1000))
        base = name + version(self._version)
        size = max(_SEGMENT_BYTES - len(name), _SEGMENT_BYTES // 2)
        pieces = [content[at : at + size] for at in range(0, len(content) or 1, size)]
        last = segment(len(pieces) - 1)
        segments = {
            segment(n): make_data(base + segment(n), piece, freshness_ms=1000, final_block=last)
            for n, piece in enumerate(pieces)
        }
        put_bounded(self._snapshots, base, segments, _SNAPSHOTS)
        return segments[segment(0)]

    def _register(self, caller: Face, fields: Fields) -> Reply:
        face = self._forwarder.faces.get(_number(fields, _FACE_ID, 0) or caller.id)
        if face is None:
            raise _CommandRefused(410, "Face not found")
        origin, cost = _number(fields, _ORIGIN, APPLICATION), _number(fields, _COST, 0)
        route = Route(_prefix(fields), face, origin, cost, _number(fields, commands.FLAGS, commands.CHILD_INHERIT))
        reply: Reply = {
            NAME: route.prefix,
            _FACE_ID: face.id,
            _ORIGIN: origin,
            _COST: cost,
            commands.FLAGS: route.flags,
        }
        if _EXPIRATION in fields:
            reply[_EXPIRATION] = fields[_EXPIRATION]
            route.expires = self._forwarder.clock.now() + min(read_nni(fields[_EXPIRATION]), 1 << 40) / 1000
        if not self._forwarder.routes.add(route):
            raise _CommandRefused(503, "Too many routes")
        return reply

    def _unregister(self, caller: Face, fields: Fields) -> Reply:
        prefix, origin = _prefix(fields), _number(fields, _ORIGIN, APPLICATION)
        face_id = _number(fields, _FACE_ID, 0) or caller.id
        if face_id in self._forwarder.faces:
            self._forwarder.routes.remove(prefix, self._forwarder.faces[face_id], origin)
        return {NAME: prefix, _FACE_ID: face_id, _ORIGIN: origin}

    def _set_strategy(self, caller: Face, fields: Fields) -> Reply:
        prefix, choices = _prefix(fields), self._forwarder.choices
        wanted = _field(dict(elements(_field(fields, commands.STRATEGY))), NAME)
        for word, strategy in self._forwarder.strategies.items():
            name = commands.STRATEGIES + generic(word)
            if wanted in (name, name + commands.STRATEGY_VERSION):
                if prefix not in choices.entries and len(choices.entries) >= _CHOICES:
                    raise _CommandRefused(503, "Too many strategy choices")
                choices.put(prefix, strategy)
                return {NAME: prefix, commands.STRATEGY: tlv(NAME, name + commands.STRATEGY_VERSION)}
        raise _CommandRefused(404, f"Unknown strategy; there are {' and '.join(self._forwarder.strategies)}")

    def _unset_strategy(self, caller: Face, fields: Fields) -> Reply:
        prefix = _prefix(fields)
        if not prefix:
            raise _CommandRefused(400, "The root must have a strategy")
        if prefix in self._forwarder.choices.entries:
            self._forwarder.choices.remove(prefix)
        return {NAME: prefix}

    def _create_face(self, caller: Face, fields: Fields) -> Reply:
        """Create a face, which may not be connected yet. It is permanent, whatever persistency the command asks for."""
        try:
            address = parse_uri(_field(fields, _URI).decode(errors="replace"), udp=True)
        except ConfigError as error:
            raise _CommandRefused(406, str(error)[:200]) from None
        permanent = [face for face in self._forwarder.faces.values() if face.permanent]
        for face in permanent:
            if face.uri == str(address):
                raise _CommandRefused(409, "A face with that URI exists", _describe(face))
        if self.dial is None:
            raise _CommandRefused(406, "This forwarder has no sockets")
        if len(permanent) >= _PERMANENT_FACES:
            raise _CommandRefused(503, "Too many faces")
        return _describe(self.dial(address))

    def _destroy_face(self, caller: Face, fields: Fields) -> Reply:
        face_id = read_nni(_field(fields, _FACE_ID))
        if face_id in self._forwarder.faces:
            self._forwarder.remove_face(self._forwarder.faces[face_id])
        return {_FACE_ID: face_id}


def _describe(face: Face) -> Reply:
    uris = {_URI: face.uri.encode(), _LOCAL_URI: face.local_uri.encode()}
    return {_FACE_ID: face.id, **uris, commands.FLAGS: 0, _PERSISTENCY: _PERMANENT}


def _field(fields: Fields, kind: int) -> bytes:
    if kind not in fields:
        raise Malformed(f"no field of type {kind}")
    return fields[kind]


def _number(fields: Fields, kind: int, default: int) -> int:
    return read_nni(fields[kind]) if kind in fields else default


def _prefix(fields: Fields) -> Name:
    prefix = _field(fields, NAME)
    if len(prefix) > _PREFIX_BYTES or len(split(prefix)) > _PREFIX_COMPONENTS:
        raise _CommandRefused(414, f"A prefix has at most {_PREFIX_COMPONENTS} components and {_PREFIX_BYTES} bytes")
    return prefix


def _response(code: int, text: str, body: Reply | None = None) -> bytes:
    response = tlv(commands.STATUS_CODE, nni(code)) + tlv(commands.STATUS_TEXT, text.encode())
    if body is not None:
        fields = (tlv(kind, nni(value) if isinstance(value, int) else value) for kind, value in body.items())
        response += tlv(commands.CONTROL_PARAMETERS, b"".join(fields))
    return tlv(commands.CONTROL_RESPONSE, response)
