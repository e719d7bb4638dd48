"""Compiles schema.lvs into schema.json, with python-ndn. Run it as `python -m iceflow.net.schema_compiler`."""

import json
from pathlib import Path
from typing import Any

from ndn.app_support.light_versec import compile_lvs

SOURCE = Path(__file__).parent / "security" / "schema" / "schema.lvs"
COMPILED = SOURCE.with_suffix(".json")


def compile_source() -> str:
    """Return the table as JSON, with one rule on each line. `checker.Term` describes the patterns in a rule."""
    model = compile_lvs(SOURCE.read_text(encoding="utf-8"))
    patterns: dict[int, list[dict[str, Any]]] = {model.start_id: []}
    for node in model.nodes:  # a parent comes before its children
        for edge in node.v_edges:
            patterns[edge.dest] = [*patterns[node.id], {"is": bytes(edge.value).hex()}]
        for edge in node.p_edges:
            patterns[edge.dest] = [*patterns[node.id], _term(edge, model.named_pattern_cnt)]
    rules = sorted(json.dumps([patterns[node.id], patterns[key]]) for node in model.nodes for key in node.sign_cons)
    return "[\n" + ",\n".join(rules) + "\n]\n"


def _term(edge: Any, named_patterns: int) -> dict[str, Any]:
    term: dict[str, Any] = {"same": edge.tag} if edge.tag <= named_patterns else {}
    for constraint in edge.cons_sets:
        (option,) = constraint.options
        words = [bytes(argument.value) for argument in option.fn.args]
        terms: dict[str, Any] = {"$eq_type": {"type": words[0][0]}, "$none_of": {"not": [w.hex() for w in words]}}
        term |= terms[option.fn.fn_id]
    return term


if __name__ == "__main__":
    COMPILED.write_text(compile_source(), encoding="utf-8")
