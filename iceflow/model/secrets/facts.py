"""Taking passwords and tokens out of a flow's facts, which are stored, sent to other nodes and compared.

Nothing that is derived from a secret stays, so a flow with a new password is still the same flow. This works on the
`repr` of a value, because that is also what release 0.1.0 stored.
"""

import ast
from collections.abc import Iterable

from iceflow.model.secrets.patterns import MASK, is_secret, may_hold_secret, spans_in_text, spans_in_value
from iceflow.model.secrets.redaction import masked, occurrences, remember


def without_secrets(name: str, written: str, others: Iterable[str] = ()) -> str:
    """The `repr` of the value called `name`, with its secrets masked. They are remembered, for messages.

    `others` are secrets from elsewhere that it may contain.
    """
    hidden, secrets = separate(name, written, others)
    remember(secrets)
    return hidden


def separate(name: str, written: str, others: Iterable[str] = ()) -> tuple[str, list[str]]:
    """Like `without_secrets`, but it returns the secrets as well, and remembers nothing."""
    name = name.partition(" of ")[0].rpartition(".")[2]  # a config's `step.argument` and `epoch of step`
    masker = _Masker([secret for secret in others if repr(secret)[1:-1] in written or secret in written])
    if not masker.others and not may_hold_secret(name + written):
        return written, []
    try:
        tree = masker.mask(name, ast.parse(written, mode="eval").body)
        return (ast.unparse(tree) if masker.found else written), masker.found
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # a `repr` need not be Python
        spans = [(0, len(written))] if is_secret(name, written) else list(spans_in_text(written))
        spans += occurrences(written, masker.others)
        return masked(written, spans), [written[start:end] for start, end in spans]


class _Masker:
    """Walks an expression. Each value goes by the name of the nearest key, keyword or parameter that holds it."""

    def __init__(self, others: list[str]) -> None:
        self.others = others
        self.found: list[str] = []

    def mask(self, name: str, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(value=value):
                text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
                if spans := [*spans_in_value(name, text), *occurrences(text, self.others)]:
                    self.found += [text[start:end] for start, end in spans]
                    return ast.Constant(masked(text, spans))
            case ast.Dict(keys=keys, values=values):
                names = [str(key.value) if isinstance(key, ast.Constant) else "" for key in keys]
                node.values = list(map(self.mask, _names_within(name, names), values))
            case ast.Call(args=arguments, keywords=keywords):
                node.args = [self.mask(name, argument) for argument in arguments]
                for inner, keyword in zip(_names_within(name, [k.arg or "" for k in keywords]), keywords, strict=True):
                    keyword.value = self.mask(inner, keyword.value)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                node.elts = [self.mask(name, item) for item in items]
        return node


def _names_within(outer: str, names: list[str]) -> list[str]:
    """All that `credentials` holds is secret, unless the names inside it tell which parts are."""
    is_all_secret = is_secret(outer, "any") and not any(is_secret(name, "any") for name in names)
    return [outer] * len(names) if is_all_secret else names


def comparable(fact: str | None) -> str | None:
    """A fact without its masks, so that it also makes no difference whether a password is given at all."""
    return "None" if fact == repr(MASK) else fact and fact.replace(f":{MASK}@", "@")
