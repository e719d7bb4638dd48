"""What a site's directory holds, and what running the command again does to it."""

import getpass
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from iceflow.net.packets.name import from_uri
from iceflow.net.security.keys import DAY, init_keys, load_keys
from iceflow.site import generated
from iceflow.site.description import HOST_KEYS, SITE_KEYS
from iceflow.site.units import short_name
from tests.site.sites import AWKWARD, LINE, Unit, contents, options_of, refusal, write
from tests.support.runs import ROOT

WITH_D = LINE.replace("links:", "  d: {spare: true}\nlinks:") + "  - [c, d]\n"
UNIT = "iceflow-word-count.service"
OWNERS = ["admin", "hosts/a", "hosts/b", "hosts/c"]
JOB = """\
import iceflow as ice
{imports}

def build(**params):
    flow = ice.Flow("job")
    flow.source(ice.io.Items([1]), name="read").sink(ice.io.Lines("-"), name="write")
    return flow
"""


def save(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def changed_since(before):
    now = contents("out")
    return {name for name in {*before, *now} - {"written.json"} if before.get(name) != now.get(name)}


def links_of(host):
    options = options_of(host)
    return [uri for uri in options["listen"] if not uri.startswith("unix")], list(options["peers"])


def install(host, *arguments):
    command = ["sh", f"out/hosts/{host}/install.sh", *arguments]
    return subprocess.run(command, env=os.environ | {"DESTDIR": "the $root"}, capture_output=True, text=True)


def test_each_host_has_its_own_secret_and_no_other_and_all_is_private():
    mask = os.umask(0)
    try:
        write(LINE)
    finally:
        os.umask(mask)
    secrets = {name: text for name, text in contents("out").items() if b"PRIVATE KEY" in text}
    assert set(secrets) == {"admin/anchor/anchor.key", *(f"{owner}/keys/node.key" for owner in OWNERS)}
    assert len(set(secrets.values())) == 5
    held = [load_keys(Path("out", owner, "keys")) for owner in OWNERS]
    assert [(keys.node, keys.admin) for keys in held] == [("admin", True), ("a", False), ("b", False), ("c", False)]
    readable = {path.name for path in [Path("out"), *Path("out").rglob("*")] if path.stat().st_mode & 0o077}
    assert readable == {"anchor.cert", "node.cert", "keys.json"}


def test_running_again_changes_nothing_and_a_new_host_changes_no_other():
    write(LINE)
    before = contents("out")
    assert write(LINE)[:3] == [f"out/hosts/{host}: unchanged" for host in "abc"]
    assert contents("out") == before
    assert write(WITH_D)[2:4] == ["out/hosts/c: unchanged", "out/hosts/d: new"]
    assert {name[:8] for name in changed_since(before)} == {"hosts/d/"}


def test_a_removed_host_is_pointed_out_and_left_alone():
    write(WITH_D)
    before = contents("out/hosts/d")
    assert "`iceflow revoke /word-count d --keys out/admin/keys --forwarder URI`" in write(LINE, renew=True)[-1]
    assert contents("out/hosts/d") == before
    shutil.rmtree("out/hosts/d")
    assert "revoke" not in write(LINE)[-1]


def test_renewing_changes_only_keys_and_mends_a_renewal_that_was_cut_short():
    write(LINE + "key_days: 10")
    before = contents("out")
    shutil.copy("out/hosts/b/keys/node.key", "out/hosts/a/keys")
    assert "is not the secret of the certificate" in refusal(LINE)
    assert write(LINE, renew=True)[0] == "out/hosts/a: changed keys"
    assert changed_since(before) == {f"{owner}/keys/node.{kind}" for owner in OWNERS for kind in ("key", "cert")}
    renewed = [load_keys(Path("out", owner, "keys")) for owner in OWNERS]
    assert [keys.admin for keys in renewed] == [True, False, False, False]
    assert [round((keys.own.not_after - time.time()) / DAY) for keys in renewed] == [365] * 4


def test_an_expired_key_is_pointed_out(monkeypatch):
    write(LINE + "key_days: 1")
    later = time.time() + 2 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert re.fullmatch("the key of '.*' expired on .*; run this again with --renew", write(LINE)[-1])
    assert write(LINE, renew=True)[-1].startswith("all keys are valid until")


def test_the_anchor_may_be_kept_elsewhere_and_is_never_made_twice():
    write(LINE)
    Path("out/admin").rename("offline")
    assert write(LINE.replace("book", "other"))[0] == "out/hosts/a: changed params.yaml"
    assert "host 'd' needs a new key, and the site's trust anchor is not in" in refusal(WITH_D)
    assert "put it back" in refusal(LINE, renew=True)
    assert "belongs to the application /word-count" in refusal(LINE + "app: other")


def test_an_anchor_of_the_user_is_used():
    anchor = init_keys(Path("out/admin/anchor"), from_uri("/word-count"))
    write(LINE)
    assert load_keys(Path("out/hosts/a/keys")).anchor.wire == anchor.own.wire


@pytest.mark.parametrize("renew", [False, True])
def test_keys_in_the_wrong_place_are_refused(renew):
    write(LINE)
    assert "belongs to the application /word-count" in refusal(LINE + "app: other", renew=renew)
    shutil.copytree("out/admin/keys", "out/hosts/d/keys")
    assert "out/hosts/d/keys holds an admin key of 'admin'" in refusal(WITH_D, renew=renew)
    shutil.rmtree("out/admin/anchor")
    init_keys(Path("out/admin/anchor"), from_uri("/word-count"))
    assert "was issued by another trust anchor" in refusal(LINE, renew=renew)


def test_no_file_of_the_user_is_overwritten_or_deleted():
    save({"out/hosts/a/params.yaml": "mine", "out/hosts/a/notes.txt": "mine"})
    assert "out/hosts/a/params.yaml is not as `iceflow site` wrote it" in refusal(LINE)
    os.remove("out/hosts/a/params.yaml")
    write(LINE + "forwarder: nfd")
    save({"out/hosts/c/routes.nfdc": "edited"})
    assert "routes.nfdc is not as" in refusal(LINE + "forwarder: nfd") and "routes.nfdc is not as" in refusal(LINE)
    os.remove("out/hosts/c/routes.nfdc")
    write(LINE)
    assert sorted(os.listdir("out/hosts/a")) == [UNIT, "install.sh", "keys", "notes.txt", "params.yaml"]


def test_a_run_that_was_cut_short_is_not_taken_for_an_edit(monkeypatch):
    def fail_at_b(path, content, durable, replace=generated.replace_file):
        if "b" in path.parts:
            raise KeyboardInterrupt
        replace(path, content, durable=durable)

    write(LINE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generated, "replace_file", fail_at_b)
        write(LINE.replace("book", "second"))
    write(LINE.replace("book", "third"))
    assert [options_of(host)["params"] for host in "abc"] == [{"input": "/srv/third.txt"}] * 3


def test_the_manual_shows_a_site_that_works_and_every_key():
    page = (ROOT / "docs/site.md").read_text()
    (site,), (shown,) = re.findall("```yaml\n(.*?)```", page, re.S), re.findall("--out out\n(out/.*?)\nall", page, re.S)
    assert write(site)[:-1] == shown.split("\n")
    assert [key for key in (*SITE_KEYS, *HOST_KEYS) if not re.search(rf"^\|[^|]*`{key}`", page, re.M)] == []


def test_an_out_that_is_a_file_is_refused():
    save({"out": "mine"})
    assert refusal(LINE).startswith("cannot use out: ")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", (1, 10)),
        ("replicas: 2\nfailover: 500ms", (2, 0.5)),
        ("failover: 30", (1, 30)),
        ("replicas: 3\nfailover: off", (3, math.inf)),
    ],
)
def test_every_host_gets_the_sites_replicas_and_failover(keys, expected):
    write(LINE + keys)
    assert {(options["replicas"], options["failover"]) for options in map(options_of, "abc")} == {expected}


def test_who_listens_and_who_connects():
    write("""
        target: word-count
        params: {input: a}
        hosts:
          behind-nat:
          gateway: {address: 192.0.2.1}
          named: {address: Named.example.org, port: 7000}
          cloud: {address: 198.51.100.1, listen: [0.0.0.0, "::"]}
        links:
          - [behind-nat, gateway]
          - {gateway: "2001:db8::1", named: }
          - [named, cloud]
        """)
    assert links_of("behind-nat") == ([], ["tcp4://192.0.2.1:6363"])
    assert links_of("gateway") == (["tcp4://192.0.2.1:6363", "tcp6://[2001:db8::1]:6363"], [])
    assert links_of("named") == (["tcp4://0.0.0.0:7000"], ["tcp6://[2001:db8::1]:6363"])
    assert links_of("cloud") == (["tcp4://0.0.0.0:6363", "tcp6://[::]:6363"], ["tcp://named.example.org:7000"])


def test_without_links_all_hosts_that_can_be_are_linked():
    write("{target: word-count, params: {input: a}, hosts: {a: , b: , c: {address: c}, d: {address: d}}}")
    to_c, to_d = "tcp://c:6363", "tcp://d:6363"
    assert [links_of(host)[1] for host in "abcd"] == [[to_c, to_d], [to_c, to_d], [], [to_c]]


def test_nfd_routes_each_node_over_every_neighbour_that_leads_there():
    write(WITH_D.replace("spare: true", "address: 192.0.2.4") + "  - [b, d]\nforwarder: nfd")
    batch = Path("out/hosts/b/routes.nfdc").read_text()
    routes = re.findall(r"^route add prefix /word-count/(\S+) nexthop udp4://192.0.2.(.):6363 cost (.)$", batch, re.M)
    assert {" ".join(route) for route in routes} == {
        *("sync 1 1", "node/a 1 1"),
        *("sync 3 1", "node/c 3 1", "node/d 3 2"),
        *("sync 4 1", "node/d 4 1", "node/c 4 2"),
    }
    with_asf = [host for host in "abcd" if "strategy/asf" in Path(f"out/hosts/{host}/routes.nfdc").read_text()]
    assert with_asf == ["b", "c", "d"]
    assert options_of("b")["listen"] == options_of("b")["peers"] == ()


def test_a_host_overrides_the_options_of_the_site():
    own = "labels: [gpu, camera], actors: [word-count, lines-to-words/2], options: {public: false, state: /big}"
    write(LINE.replace("192.0.2.2", f"192.0.2.2, {own}") + "options: {public: true, http: 'localhost:80'}")
    keys = ("labels", "actors", "public", "http", "state")
    assert [[options_of(host)[key] for key in keys] for host in "ab"] == [
        [(), None, True, "localhost:80", Path("/var/lib/iceflow/word-count/state")],
        [("camera", "gpu"), "word-count,lines-to-words/2", False, "localhost:80", Path("/big")],
    ]


def test_text_stays_text_and_parameters_are_only_in_their_private_file():
    save({"a $job 100%.py": JOB.format(imports="")})
    params = {"text": AWKWARD, "hush": "swordfish", "empty": "", "null": "null", "long": "x " * 200}
    site = {"target": "a $job 100%.py", "params": params, "hosts": {"küche": {"options": {"trace": AWKWARD}}}}
    write(json.dumps(site).replace('"empty"', '"number": 007, "list": [1.10, no], "empty"'))
    options = options_of("küche")
    assert options["params"] == params | {"number": "007", "list": "1.10,no"}
    assert (options["target"], options["trace"]) == ("/etc/iceflow/job/flow/a $job 100%.py", Path(AWKWARD))
    assert [name for name, text in contents("out").items() if b"swordfish" in text] == ["hosts/küche/params.yaml"]


def test_no_two_applications_share_a_name_and_each_name_suits_a_unit_and_a_socket():
    apps = ["/a", "/a/b", "/a.b", "/a-b", "/a%20b", "/a%24b", "/%C3%A9", "/....", "/-a", "/" + "a" * 99, "/" + "a" * 98]
    names = [short_name(from_uri(app)) for app in apps]
    assert names[:2] == ["a", "a.b"] and len(set(names)) == len(apps)
    assert all(re.fullmatch(r"\w[\w.-]{0,49}", name, re.ASCII) for name in names)


def test_the_target_is_copied_with_what_it_imports_and_the_listed_files():
    job = JOB.format(imports="import helper, tools.deep")
    save({"app/config.yaml": "flow: ../code/job.py", "code/job.py": job, "code/helper.py": "", "code/unused.py": ""})
    save({"code/tools/__init__.py": "", "code/tools/deep.py": "", "models/large/weights": "1"})
    site = "target: app/config.yaml\nhosts: {a: }\n"
    write(site + "files: [models]")
    code = {"app/config.yaml", "code/job.py", "code/helper.py", "code/tools/__init__.py", "code/tools/deep.py"}
    assert set(contents("out/hosts/a/flow")) == {*code, "models/large/weights"}
    assert options_of("a")["target"] == "/etc/iceflow/job/flow/app/config.yaml"
    for listed in (".", "out/admin", "out/hosts/a/params.yaml"):
        assert f"site.yaml:3: {listed} would bring private keys" in refusal(f"{site}files: [{listed}]")
    Path("models/link").symlink_to("../out/admin/anchor/anchor.key")
    assert "would bring private keys" in refusal(site + "files: [models]")
    assert write(site)[0] == "out/hosts/a: changed flow"
    assert set(contents("out/hosts/a/flow")) == code and not Path("out/hosts/a/flow/models").exists()


def test_a_full_path_is_left_to_the_hosts():
    write("target: /srv/job.py\napp: /org/job\nhosts: {a: {actors: [anything]}}")
    assert [options_of("a")[key] for key in ("target", "app", "actors")] == ["/srv/job.py", "/org/job", "anything"]


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for hosts with systemd")
def test_the_installer_keeps_secrets_private_and_refuses_the_files_of_another_host():
    site = f"{LINE}user: {getpass.getuser()}"
    write(site)
    assert install("a").returncode == 0
    installed = Path("the $root/etc/iceflow/word-count")
    readable = {path.name for path in Path("the $root").rglob("*") if path.is_file() and path.stat().st_mode & 0o077}
    assert readable == {UNIT, "host"}
    save({installed / "keys/revocations": "learnt"})
    before = contents("the $root")
    assert "these files are for host b, and this is a" in install("b").stderr and contents("the $root") == before
    write(site.replace("book", "other"), renew=True)
    assert install("a", "--keys").returncode == 0
    assert contents(installed / "keys") == contents("out/hosts/a/keys") | {"revocations": b"learnt"}
    assert "book" in (installed / "params.yaml").read_text()


def test_a_unit_restarts_after_a_crash_but_not_after_a_stop_or_a_refusal():
    write(LINE)
    settings = Unit(f"out/hosts/a/{UNIT}").settings
    assert (settings["Restart"], settings["RestartPreventExitStatus"]) == ("on-failure", "2")


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="systemd-analyze is not installed")
@pytest.mark.parametrize("forwarder", ["embedded", "nfd"])
def test_systemd_finds_no_fault_in_the_units(forwarder):
    (program := Path("a 100% node").absolute()).symlink_to(sys.executable)
    write(LINE + f"forwarder: {forwarder}\nprogram: {program}\noptions: {{trace: {json.dumps(AWKWARD)}}}")
    units = sorted(Path("out/hosts/b").glob("*.service"))
    for unit in units:
        unit.write_text(unit.read_text().replace("ExecStart=nfdc", "ExecStart=true"))  # the program must exist
        unit.chmod(0o644)
    result = subprocess.run(["systemd-analyze", "verify", "--man=no", *units], capture_output=True, text=True)
    assert result.returncode == 0 and "word-count" not in result.stderr, result.stderr
