"""Masking the passwords and tokens in the values of a flow's fingerprint, which is stored and sent to other nodes.

Nothing that is derived from a secret stays, so a flow with a new password is still the same flow. The functions here
work on the `repr` of a value, because that is what a fingerprint holds.
"""

import ast
from collections.abc import Iterable

from iceflow.model.secrets.patterns import MASK, is_secret, may_hold_secret, spans_in_text, spans_in_value
from iceflow.model.secrets.redaction import masked, occurrences, remember


def without_secrets(name: str, written: str, others: Iterable[str] = ()) -> str:
    """Mask the secrets in `written`, the `repr` of the value called `name`, and remember to hide them in messages.

    `others` are secrets from elsewhere that the value may contain.
    """
    hidden, secrets = separate(name, written, others)
    remember(secrets)
    return hidden


def separate(name: str, written: str, others: Iterable[str] = ()) -> tuple[str, list[str]]:
    """Return what `without_secrets` does, and the secrets that it found. They are not remembered."""
    name = name.partition(" of ")[0].rpartition(".")[2]  # of a config's `step.argument` or `epoch of step`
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
    """Masks the constants in an expression. Each is judged by the name of the nearest key or keyword that holds it."""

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
    """Return the names by which to judge the parts of a container called `outer`, whose own keys are `names`.

    Everything in a container such as `credentials` is secret, unless its keys tell which of its parts are.
    """
    is_all_secret = is_secret(outer, "any") and not any(is_secret(name, "any") for name in names)
    return [outer] * len(names) if is_all_secret else names


def comparable(fact: str | None) -> str | None:
    """Return a value without its masks, so that it makes no difference whether a password is given at all."""
    return "None" if fact == repr(MASK) else fact and fact.replace(f":{MASK}@", "@")
