"""A mistake in a site's file gets its line, its cause and a remedy, and nothing is written."""

from pathlib import Path

import pytest

from tests.site.sites import LINE, contents, refusal, write

B = "b: {address: 192.0.2.2}"
LINKS = "links:\n  - [a, b]\n  - [b, c]\n"
CAMERA = """\
actors:
  read: {run: "iceflow.io:Lines", with: {path: in.txt}, requires: [camera]}
  write: {run: "iceflow.io:Lines", with: {path: out.txt}, from: read}
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "says"),
    [
        (LINE, "", 1, "the file is empty; a site has a `target`"),
        (LINE, "- a", 1, "a site must be a mapping"),
        ("hosts:", "host:", 3, "no key 'host'; did you mean 'hosts'?"),
        ("target: word-count\n", "", 1, "`target` is missing"),
        ("word-count", "word-cuont", 1, "did you mean 'word-count'?"),
        ("word-count", "job.py", 1, "no file job.py; give its path relative to this file"),
        ("word-count", "/srv/job.py", 1, "add `app`"),
        ("{input: /srv/book.txt}", "{}", 2, "needs a value for `input`; add that under `params`"),
        ("{input: /srv/book.txt}", "\n  input: a\n  inptu: b", 4, "no parameter 'inptu'"),
        ("/srv/book.txt", "null", 2, "the parameter 'input' has no value"),
        ("/srv/book.txt", "{a: 1}", 2, "must be one value or a list of values"),
        ("/srv/book.txt", "['a,b', c]", 2, "has a comma"),
        (B, "a: {}", 5, "duplicate key 'a'"),
        (B, "A: {}", 5, "would share a directory"),
        (B, "admin: {}", 5, "the name of the site's admin key"),
        *[(B, f"{name}: {{}}", 5, "cannot be a host's name") for name in ["../b", "/b", "..", "-b", "'b c'", '"b\\n"']],
        (B, "b" * 101 + ": {}", 5, "choose a shorter one"),
        (B, "b: 192.0.2.2", 5, "host 'b' must be a mapping"),
        (B, "b: {adress: 192.0.2.2}", 5, "did you mean 'address'?"),
        *[
            ("192.0.2.2", address, 5, "is not an IP address or a DNS name")
            for address in ["192.0.2.2:7000", "192.0.2", "192.0.2.256", "192.0.2.2/24", "tcp://b", "fe80::1%eth0"]
        ],
        ("192.0.2.2", "0.0.0.0", 5, "put it under `listen`"),
        ("192.0.2.2", "192.0.2.1", 8, "both have the address 192.0.2.1"),
        (B, "b: {port: 0}", 5, "from 1 to 65535"),
        (B, "b: {labels: [big gpu]}", 5, "a label has up to 63"),
        (B, "b: {spare: yes}", 5, "must be true or false"),
        (B, "b: {spare: true, actors: [word-count]}", 5, "either `actors` or `spare`"),
        (B, "b: {address: b, actors: [word-cont]}", 5, "did you mean 'word-count'?"),
        (B, 'b: {user: "root\\nGroup=root"}', 5, "`user` must be a name"),
        (B, "b: {program: iceflow-node}", 5, "the full path of iceflow-node"),
        (B, "b: {options: {until_done: true}}", 5, "did you mean 'until-done'?"),
        (B, "b: {options: {http: 8080}}", 5, "takes HOST:PORT"),
        (B, "b: {options: {insecure: true}}", 5, "a key for that name"),
        (B, "b: {options: {restore: /srv/snapshot}}", 5, "it is for one start"),
        (B, "b: {options: {peer: [b:6363]}}", 5, "is not a forwarder's URI"),
        (B, 'b: {options: {trace: "a\\0"}}', 5, "stands for no character"),
        (B, "b: {options: {forwarder: 'unix:///a'}}", 5, "needs `forwarder: nfd`"),
        ("[b, c]", "[b, d]", 9, "no host 'd'"),
        ("[b, c]", "[b, b]", 9, "to itself"),
        ("[b, c]", "[b, a]", 9, "already linked"),
        *[("[b, c]", link, 9, "write each as [a, b]") for link in ["b:c", "b: c", "b-c", "[a, b, c]"]],
        ("  - [b, c]\n", "", 6, "no links lead from host 'a' to host 'c'; add a link such as [a, c]"),
        ("{address: 192.0.2.2}\n  c: {address: 192.0.2.3}", "\n  c:", 9, "give one of them an `address`"),
        ("{address: 192.0.2.3}", "\nforwarder: nfd", 10, "NFD needs both ends of a link; give host 'c' an `address`"),
        (LINKS, "forwarder: ndnd", 7, "one of embedded, nfd"),
        (LINKS, "key_days: 0", 7, "must be above 0"),
        (LINKS, "replicas: 6", 7, "`replicas` must be a whole number from 1 to 5"),
        (LINKS, "replicas: two", 7, "`replicas` must be"),
        (LINKS, "failover: 100ms", 7, "`failover` must be a time of at least 0.2 seconds"),
        (B, "b: {options: {replicas: 2}}", 5, "give it at the top of the file"),
        (B, "b: {options: {failover: 2}}", 5, "give it at the top of the file"),
        (LINKS, "app: /localhost/a", 7, "choose another prefix"),
        (LINKS, "files: [model.bin]", 7, "remove `files`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(old, new, line, says):
    assert old in LINE
    message = refusal(LINE.replace(old, new))
    assert message.startswith(f"site.yaml:{line}: ") and says in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("nodes", "host", "says"),
    [
        ("", "{}", "no host would run read/1; list it in the `actors` of a host with the label 'camera'"),
        ("", "{labels: camera, actors: read}", "no host would run write/1"),
        ("", "{actors: [read, write]}", "is to run read/1, which requires the label 'camera'"),
        ("", "{labels: camera, spare: true}", "no host would start the run"),
        ("nodes: {b: {actors: [write]}}", "{labels: camera}", "keeps write/1 for node 'b', which is not a host"),
    ],
)
def test_a_site_on_which_the_flow_would_wait_for_ever_is_refused(nodes, host, says):
    Path("camera.yaml").write_text(CAMERA + nodes)
    assert says in refusal(f"target: camera.yaml\nhosts:\n  a: {host}")


def test_the_labels_and_lists_in_a_config_count():
    Path("camera.yaml").write_text(CAMERA + "nodes: {a: {actors: [read, write], labels: [camera]}}")
    assert write("target: camera.yaml\nhosts: {a: }")[0] == "out/hosts/a: new"


def test_a_message_does_not_quote_a_password():
    Path("job.py").write_text("def build(password):\n    raise ValueError(f'{password} is wrong')")
    assert refusal("target: job.py\nparams: {password: swordfish}\nhosts: {a: }") == (
        "site.yaml:1: job.py:2: ValueError: <hidden> is wrong"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_site(encoding, shell):
    write(LINE)
    before = contents("out")
    Path("site.yaml").write_text(LINE, encoding=encoding, newline="\r\n")
    assert shell.iceflow("site", "site.yaml", "--out", "out").finish().err.count("unchanged") == 3
    assert contents("out") == before
