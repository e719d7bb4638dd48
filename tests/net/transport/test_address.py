import pytest

from iceflow.model.errors import ConfigError
from iceflow.net.transport import address as transport
from iceflow.net.transport.address import find_forwarder, parse_uri


@pytest.mark.parametrize(
    ("uri", "canonical"),
    [
        ("unix:///run/a b/x#1?.sock", "unix:///run/a b/x#1?.sock"),
        ("tcp://127.0.0.1:7", "tcp4://127.0.0.1:7"),
        ("tcp://router.example", "tcp://router.example:6363"),
        ("tcp4://router.example:7/", "tcp4://router.example:7"),
        ("tcp6://[::1]:7", "tcp6://[::1]:7"),
        ("udp://[::1]", "udp6://[::1]:6363"),
    ],
)
def test_uris_have_a_canonical_form(uri, canonical):
    assert str(parse_uri(uri, udp=True)) == canonical


@pytest.mark.parametrize(
    ("uri", "hint"),
    [
        ("/run/nfd.sock", "unix:///path"),
        ("unix://nfd.sock", "absolute"),
        ("unix:///" + "a" * 200, "shorter"),
        ("http://host", "tcp://host:port"),
        ("tcp://", "tcp://host:port"),
        ("tcp://:7", "host"),
        ("tcp://host:port", "tcp://host:port"),
        ("tcp://host:70000", "range"),
        ("tcp://host:7/path", "nothing else"),
        ("tcp://[::1", "tcp://host:port"),
        ("tcp://a..b:7", "tcp://host:port"),
        ("udp://host:7", "between forwarders"),
    ],
)
def test_a_bad_uri_is_quoted_with_a_remedy(uri, hint):
    with pytest.raises(ConfigError, match=hint) as error:
        parse_uri(uri)
    assert uri in str(error.value)


@pytest.fixture
def configs(tmp_path, monkeypatch):
    (tmp_path / ".ndn").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NDN_CLIENT_TRANSPORT", raising=False)
    monkeypatch.setattr(transport, "SYSTEM_CONFIGS", [str(tmp_path / "system.conf")])
    return tmp_path / ".ndn/client.conf", tmp_path / "system.conf"


def test_each_place_overrides_the_one_before(configs, monkeypatch):
    user, system = configs
    assert find_forwarder(None).endswith("/run/nfd/nfd.sock")
    system.write_text("transport=unix:///system\n")
    assert find_forwarder(None) == "unix:///system"
    user.write_text("; a comment\n transport = unix:///user \n")
    assert find_forwarder(None) == "unix:///user"
    monkeypatch.setenv("NDN_CLIENT_TRANSPORT", "tcp4://127.0.0.1:7")
    assert find_forwarder(None) == "tcp4://127.0.0.1:7"
    assert find_forwarder("unix:///given") == "unix:///given"


def test_a_bad_setting_is_reported_with_its_place(configs, monkeypatch):
    configs[0].write_text("\ntransport=nfd.sock\n")
    with pytest.raises(ConfigError, match=r"client\.conf, line 2"):
        find_forwarder(None)
    monkeypatch.setenv("NDN_CLIENT_TRANSPORT", "nfd.sock")
    with pytest.raises(ConfigError, match="NDN_CLIENT_TRANSPORT"):
        find_forwarder(None)


@pytest.mark.parametrize(
    "text",
    ["", ";transport=unix:///commented\npib=pib-sqlite3\n", "transport=\n", "[other]\ntransport=unix:///other\n"],
)
def test_only_the_first_config_that_exists_is_read(configs, text):
    user, system = configs
    system.write_text("transport=unix:///system\n")
    user.write_text(text)
    assert find_forwarder(None) == transport.DEFAULT_URI


def test_an_empty_variable_means_the_default_socket(configs, monkeypatch):
    configs[0].write_text("transport=unix:///user\n")
    monkeypatch.setenv("NDN_CLIENT_TRANSPORT", "")
    assert find_forwarder(None) == transport.DEFAULT_URI


def test_a_config_that_cannot_be_read_is_not_passed_over(configs):
    configs[0].mkdir()
    with pytest.raises(ConfigError, match=r"cannot read .*client\.conf.*NDN_CLIENT_TRANSPORT"):
        find_forwarder(None)
