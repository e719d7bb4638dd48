"""Configs as editors save them, and as they are pasted from elsewhere."""

import codecs

import pytest

from iceflow.config.yaml_tree import read_yaml
from iceflow.model.errors import ConfigError

CLEAN = "app: zählen\nparams:\n  wide: 東京\u3000駅\n  quoted: '“x”\xa0'\n\n  note: |\n    one\n    two\n"
TREE = {"app": "zählen", "params": {"wide": "東京\u3000駅", "quoted": "“x”\xa0", "note": "one\ntwo\n"}}


def read(tmp_path, content):
    path = tmp_path / "réglages (2).YAML"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(path, "app.yaml", "a config has `actors` or `flow`")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN + "\n  \n",
    ],
    ids=["byte-order mark", "UTF-16", "big-endian UTF-16", "unmarked UTF-16", "CR", "no final newline", "blank lines"],
)
def test_an_everyday_form_gives_the_same_values_on_the_same_lines(tmp_path, content):
    root = read(tmp_path, content)
    assert root.plain() == TREE
    assert root.data["params"].data["note"].where == "app.yaml:6"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\rb: 2\rc: \xe9\r", "3: this is not UTF-8 text; save the file as UTF-8"),
        (b"\xef\xbb\xbfa: 1\r\n\xe9: 2", "2: this is not UTF-8 text"),
        ("a: 1\rb: \x1a", "2: YAML does not allow the character"),
        ("a: 1\npath: “out.txt”\n", "2: there is a left double quotation mark"),
        ("a: 1\npath: out.txt\xa0\n", "2: there is a no-break space"),
        ("a: 1\npath: out.txt\xa0# note\n", "2: there is a no-break space"),
        ("a:\n\xa0\xa0b: 1\n", "2: there is a no-break space"),
        ("with: {path:\xa0out}\n", "1: there is a no-break space"),
        ("app:\xa0demo\nparams: {}\n", "2: YAML syntax: .* no-break space"),
        ("```yaml\na: 1\n```\n", "1: .* code fence"),
        ("a: 1\nb: [1", "2: YAML syntax"),
    ],
)
def test_what_cannot_be_read_as_it_was_meant_is_named(tmp_path, content, message):
    with pytest.raises(ConfigError, match=f"^app.yaml:{message}"):
        read(tmp_path, content)
