"""Parsing lines that each hold one JSON value."""

import json
import re
from collections.abc import Sequence
from typing import Any

from iceflow.io.files.decoding.text import LineReader
from iceflow.model.errors import InputError

# Matches the first line of a JSON document that has several.
_OPENS_DOCUMENT = re.compile(r"\{|\[|\[\s*\{.*[,{\[]|\[\s*\{|\[\s*\[.*,")
_JSON_NAME = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)


def json_values(
    lines: list[str], numbers: Sequence[int], reader: LineReader, decoder: json.JSONDecoder
) -> tuple[list[Any], set[int]]:
    """Return the values, and the indexes of the lines that are blank or were rejected.

    A file that is one JSON document is refused.
    """
    decode = decoder.raw_decode
    records, left_out = [], set()
    for index, line in enumerate(lines):
        if not (text := line.strip(" \t")):
            left_out.add(index)
            continue
        try:
            value, end = decode(text)
            if end < len(text):
                raise json.JSONDecodeError("Extra data", text, end)
        except (ValueError, RecursionError) as error:
            if reader.first == 1 and _OPENS_DOCUMENT.fullmatch(text) and not "".join(lines[:index]).strip():
                raise _not_json_lines(reader, text) from None
            left_out.add(index)
            reader.reject(numbers[index], line, _fault(error, line))
        else:
            records.append(value)
    if reader.first == 1 and len(records) == 1 and type(records[0]) is list and _JSON_NAME.search(reader.name):
        raise InputError(f"{_not_json_lines(reader, '[')}. If the array is one record, name the file .jsonl")
    return records, left_out


def _not_json_lines(reader: LineReader, first_line: str) -> InputError:
    """Return an error that ignores `on_error`: skipping the bad lines would leave fragments, and look like success."""
    what, selector = ("one JSON array", ".[]") if first_line.startswith("[") else ("indented JSON", ".")
    return InputError(
        f"{reader.name} is {what}, not JSON Lines with one record on each line; convert it, "
        f"as with `jq -c '{selector}'`, or load it with json.load and give the records to ice.io.Items"
    )


def _fault(error: Exception, line: str) -> str:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        indent = len(line) - len(line.lstrip(" \t"))
        cause = f"{error.msg.removesuffix(' at')} at column {indent + error.pos + 1}"
    return f"broken JSON: {cause}; put one whole value on each line"
