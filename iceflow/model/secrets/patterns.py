"""Recognising passwords and tokens: by the name that a value has, or by its place in a URL or connection string.

The patterns come in two variants. *Text* is a message, in which a secret ends at white space. A *value* is the whole of
one parameter or option, in which a secret may contain spaces.
"""

import re
from collections.abc import Iterator

MASK = "<hidden>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ENDINGS = (
    *("password", "passwords", "passwd", "passphrase", "passcode", "secret", "secrets", "credential", "credentials"),
    *("authorization", "apikey", "apikeys", "apitoken", "apitokens", "authtoken", "accesstoken", "privatekey"),
    *("accesskey", "accountkey", "authkey", "encryptionkey", "licensekey", "masterkey", "secretkey", "signingkey"),
    *("subscriptionkey", "sharedaccesssignature"),
)
# These names also have everyday meanings, as in `pad_token` or `pass=2`. They are not secrets after a word of
# `_EVERYDAY`, or if their value is a small number.
_AMBIGUOUS = {"token", "pass", "pw", "pwd", "auth", "jwt", "bearer"}
_EVERYDAY = {
    *("bos", "eos", "pad", "unk", "unknown", "sep", "cls", "mask", "start", "stop", "end", "split"),
    *("first", "second", "last", "min", "max", "per", "by", "low", "high", "band"),
}
_SMALL_NUMBER = re.compile(r"-?[0-9]{1,5}(\.[0-9]+)?")
_NO_VALUE = {"", "...", MASK, "None", "null", "True", "true", "False", "false"}
_PLAIN = re.compile(r"[A-Za-z_-]{0,15}|[0-9]{0,7}|.{0,5}")  # a word, a number or very short text

# The password ends at the last `@` before the path. Digits between the colon and the path are a port.
_USER_INFO = r":/{1,2}[^\s:/?#\[]*:(?![0-9]+(?:[/?#,;\s]|$))((?:(?!://)[^@%s])*+(?:@[^\s@/?#,;'\"]*+(?=@))*)@"
_PASSWORD_IN_TEXT, _PASSWORD_IN_VALUE = _USER_INFO % r"\s", _USER_INFO % ""
_TOKEN_AS_USER = r"(?:https?|wss?|rediss?|nats)://([^\s:/?#@]+)(?::(?:x-oauth-basic)?)?@"
_WITHOUT_SCHEME = r"^(?:jdbc:oracle:\w+:)?[\w.-]+[:/](?!/)(\S+)@[\w(/\[]"
_BEARER = r"\bBearer ([\w.~+/=-]+)"
_WEBHOOK_PATH = r"://[^/\s]+/(\S+)"
_CONNECTION_WORDS = {"dsn", "url", "uri", "db", "database", "conn", "connection", "proxy", "broker"}

_NAME = r"(?<![\w.-])([\w.-]++)"
_ASSIGNED_IN_TEXT = _NAME + r"""(?:=(?!=)|['"]: ?(?=b?['"])|:(?=[^\s/]))"""
_ASSIGNED_IN_VALUE = _NAME + r"""['"]?\s*+[=:]\s*+"""
_QUOTED = r"""b?'((?:[^'\\\n]|\\.)*+)'|b?"((?:[^"\\\n]|\\.)*+)"|\{((?:[^}\n]|\}\})*+)\}|"""
_AFTER_SCHEME = r"(?:(?:Basic|Bearer|Token) )?"
_QUERY_VALUE = r"""([^\s&#'"]*)"""
_VALUE_IN_TEXT = _QUOTED + _AFTER_SCHEME + r"""([^\s;'",)]*)"""
_VALUE_IN_VALUE = _QUOTED + _AFTER_SCHEME + r"([^\s;]*)"
_VALUE_BEFORE_SEMICOLON = _QUOTED + r"([^;]*)"
_BARE_QUERY = r"[\w.-]+=[^&;\s]*(?:&[\w.-]+=[^&;\s]*)+"
_DIRECTORY = r"(?<=/)[\w.-]+=[^/&;\s]*/"  # as in a partitioned table: `events/auth=google/1.csv`
_HINTS = ("@", "key", "secret", "credential", "sig", "appid", "webhook", *_AMBIGUOUS)
_QUERY_NAMES = {"key", "sig", "signature", "appid"}


def is_secret(name: str, value: str) -> bool:
    """Whether a value is a secret because of its name. The name's end decides, so `password_file` is not one."""
    if value in _NO_VALUE or value.startswith("${"):
        return False
    words = _words(name)
    if "".join(words).endswith(_ENDINGS):
        return words[0] not in ("is", "has", "use")
    if not words or words[-1] not in _AMBIGUOUS:
        return False
    return _EVERYDAY.isdisjoint(words[-2:]) and not _SMALL_NUMBER.fullmatch(value)


def may_hold_secret(text: str) -> bool:
    """A quick test that lets most text skip the patterns. No pattern can match text that has none of `_HINTS`."""
    lowered = text.lower()
    return any(sign in lowered for sign in _HINTS)


def is_distinctive(secret: str) -> bool:
    """Whether a secret is unlikely to occur in text by chance. `postgres` is not, as it could be a step's name."""
    return not _PLAIN.fullmatch(secret)


def spans_in_text(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret in a message, which may quote URLs and connection strings."""
    if may_hold_secret(text):
        yield from _in_urls(text, _PASSWORD_IN_TEXT)
        yield from _assigned(text, _ASSIGNED_IN_TEXT, _VALUE_IN_TEXT)


def spans_in_value(name: str, value: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret in the value of the parameter or option `name`."""
    if is_secret(name, value):
        yield 0, len(value)
        return
    if not may_hold_secret(name + value):
        return
    yield from _in_urls(value, _PASSWORD_IN_VALUE)
    yield from _assigned(value, _ASSIGNED_IN_VALUE, _VALUE_BEFORE_SEMICOLON if ";" in value else _VALUE_IN_VALUE)
    words = _words(name)
    if "://" not in value and ("@tcp(" in value or not _CONNECTION_WORDS.isdisjoint(words)):
        yield from (match.span(1) for match in re.finditer(_WITHOUT_SCHEME, value))
    if "webhook" in words:
        yield from (match.span(1) for match in re.finditer(_WEBHOOK_PATH, value))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _in_urls(text: str, password: str) -> Iterator[tuple[int, int]]:
    yield from (match.span(1) for match in re.finditer(password, text) if match[1])
    for pattern in (_TOKEN_AS_USER, _BEARER):
        yield from (match.span(1) for match in re.finditer(pattern, text) if is_distinctive(match[1]))


def _is_directory(text: str, start: int) -> bool:
    """Whether the `name=value` at `start` is a directory's name. In a web address it may be a token, so it is not."""
    return re.compile(_DIRECTORY).match(text, start) is not None and re.search(r"(?:http|ws)s?://", text) is None


def _assigned(text: str, assignment: str, value_pattern: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the secret values in assignments such as `name=value` and `name: value`."""
    for assigned in re.finditer(assignment, text):
        name, in_query = assigned[1], text.endswith(("?", "&", "#"), 0, assigned.start())
        may_be_key = in_query and name.lower().rpartition("-")[2] in _QUERY_NAMES
        if name.lower() in _AMBIGUOUS and _is_directory(text, assigned.start()):
            continue
        if may_be_key or is_secret(name, "any"):
            in_query = in_query or (assigned.start() == 0 and re.fullmatch(_BARE_QUERY, text) is not None)
            value = re.compile(_QUERY_VALUE if in_query else value_pattern).match(text, assigned.end())
            assert value is not None and value.lastindex is not None  # the last alternative matches anything
            found = value[value.lastindex]
            if is_distinctive(found) if may_be_key else is_secret(name, found):
                yield value.span(value.lastindex)
