"""Parameters in YAML, as in the file of `--param-file`. Each means the same as the text after `-p NAME=`."""

import math
from collections.abc import Mapping
from pathlib import Path

import yaml

from iceflow.config.yaml_tree import entries, one_or_many, read_yaml
from iceflow.model.parameters.conversion import Value
from iceflow.model.secrets.redaction import remember_parameters


def read_param_file(path: Path) -> dict[str, str]:
    root = read_yaml(path, str(path), "write a line `name: value` for each parameter")
    return parameter_texts(root, "a file of parameters")


def format_param_file(params: Mapping[str, str]) -> str:
    return yaml.safe_dump(dict(params), default_style='"', allow_unicode=True, width=math.inf)


def parameter_texts(mapping: Value | None, what: str) -> dict[str, str]:
    """Return each value as it was written, and a list with commas between its items. Remember the secrets."""
    params = {name: _text(name, value) for name, value in entries(mapping, what).items()}
    remember_parameters(params)
    return params


def _text(name: str, value: Value) -> str:
    if value.data is None:
        raise value.error(f'the parameter {name!r} has no value; give it one, or "" for empty text, or remove it')
    texts = []
    for item in one_or_many(value):
        if item.text is None:
            raise item.error(
                f"the parameter {name!r} must be one value or a list of values, as for -p; "
                f"put text that has {{ }} or [ ] in quotes, and anything more into the `params` of a config"
            )
        if item is not value and "," in item.text:
            raise item.error(
                f"an item of the parameter {name!r} has a comma, which would split it in two, as with -p; "
                f"put this list into the `params` of a config"
            )
        texts.append(item.text)
    return ",".join(texts)
