"""The arguments of `Mqtt`: a broker's address, the credentials and certificates for it, and what to ask of it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote, urlsplit

from iceflow.io.mqtt.topics import text_fault
from iceflow.model.errors import ConfigError

if TYPE_CHECKING:
    import ssl

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_FORM = "mqtt://[user@]host[:port], or mqtts://... for TLS"
_STRICT_CHECKS = range(78, 95)  # OpenSSL's codes for the faults that only its strict verification finds
_WRONG_DATES = (9, 10)
_MAX_SESSION_SECONDS = 2**32 - 1


class Broker:
    """A broker's address and login. It holds no password, only the name of the environment variable that has it."""

    def __init__(self, url: str, password_env: str, ca_file: str | None, cert_file: str | None) -> None:
        """Validate the arguments. No error message repeats `url`, because that may contain a password."""
        if not isinstance(url, str):
            raise ConfigError(f"an MQTT URL is {_FORM}")
        if ":" in url.split("://", 1)[-1].rpartition("@")[0]:
            raise ConfigError(
                f"the MQTT URL holds a password; "
                f"give only the user there, and the password in the environment variable {password_env}"
            )
        try:
            parts = urlsplit(url)
            scheme, host, port = parts.scheme, parts.hostname or "", parts.port
            host.encode("idna")
        except ValueError:
            raise ConfigError(f"the MQTT URL has a bad host or port; write {_FORM}") from None
        if scheme not in _PORTS or not host or port == 0:
            raise ConfigError(f"an MQTT URL is {_FORM}")
        if parts.path.strip("/") or "?" in url or "#" in url:
            raise ConfigError(f"an MQTT URL is {_FORM}; give what follows the port as `topic`")
        if scheme == "mqtt" and (ca_file or cert_file):
            raise ConfigError("`ca_file` and `cert_file` are for TLS; begin the URL with mqtts://")
        self.scheme, self.host, self.port = scheme, host, port or _PORTS[scheme]
        self.user = unquote(parts.username) if parts.username else None
        self.password_env = password_env
        self.ca_file, self.cert_file = ca_file, cert_file

    def __str__(self) -> str:
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def password(self) -> str | None:
        return os.environ.get(self.password_env)

    def login_advice(self) -> str:
        if self.user is None:
            return f"name a user, as in {self.scheme}://USER@host, and put the password in {self.password_env}"
        if self.password() is None:
            return f"put the password of {self.user!r} in the environment variable {self.password_env}"
        return f"check the user {self.user!r}, and the password in {self.password_env}"

    def tls(self) -> "ssl.SSLContext | None":
        """Return a TLS context that verifies the broker's certificate and name, or None for a plain connection."""
        if self.scheme == "mqtt":
            return None
        import ssl

        option, file, holds = "ca_file", self.ca_file, "certificates"
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                option, file, holds = "cert_file", self.cert_file, "a certificate and its unencrypted key"
                context.load_cert_chain(self.cert_file, password="")
        except ssl.SSLError:
            raise ConfigError(f"`{option}` must hold {holds} in PEM form, and {file} does not") from None
        except OSError as error:
            raise ConfigError(f"cannot read the `{option}` {file}: {error.strerror}") from None
        return context

    def certificate_advice(self, verify_code: int) -> str:
        if verify_code in _STRICT_CHECKS:
            return (
                "Python 3.13 and later verify certificates strictly, so make the authority's certificate again, with "
                "the same key and subject: `openssl req -new -x509 -days 3650 -key ca.key -out ca.crt -addext "
                "keyUsage=critical,keyCertSign,cRLSign`. If the broker's own certificate is at fault, issue it again "
                "with the extensions subjectAltName and authorityKeyIdentifier"
            )
        if verify_code in _WRONG_DATES:
            return "check this host's clock, and renew the certificate if it has expired"
        return "use a host name that it lists, and give its authority's certificate as `ca_file`"


class MqttOptions:
    """Validates and holds the arguments that `Mqtt` describes. Its source, sink and connections all read them here."""

    def __init__(
        self,
        url: str,
        topic: str | Sequence[str] | None = None,
        *,
        qos: int = 1,
        format: Literal["text", "json", "bytes"] = "text",
        client_id: str | None = None,
        session_seconds: int | None = None,
        retain: bool = False,
        retained: Literal["keep", "skip", "mark"] = "keep",
        password_env: str = "ICEFLOW_MQTT_PASSWORD",
        ca_file: str | os.PathLike[str] | None = None,
        cert_file: str | os.PathLike[str] | None = None,
    ) -> None:
        files = [os.path.expanduser(file) if file else None for file in (ca_file, cert_file)]
        self.broker = Broker(url, password_env, *files)
        if type(qos) is not int or qos not in (0, 1):
            raise ConfigError(f"`qos` is 0 or 1, not {qos!r}; a source at 1 also gets what was published at 2")
        if format not in ("text", "json", "bytes"):
            raise ConfigError(f'`format` is "text", "json" or "bytes", not {format!r}')
        if retained not in ("keep", "skip", "mark"):
            raise ConfigError(f'`retained` is "keep", "skip" or "mark", not {retained!r}')
        if client_id is not None and (fault := text_fault(client_id)):
            raise ConfigError(f"{client_id!r} cannot be a `client_id`: {fault}")
        if session_seconds is not None and not (
            type(session_seconds) is int and 0 < session_seconds <= _MAX_SESSION_SECONDS
        ):
            raise ConfigError(f"`session_seconds` is a whole number from 1 to 2**32 - 1, not {session_seconds!r}")
        self.topic, self.qos, self.format, self.retain = topic, qos, format, retain
        self.client_id, self.session_seconds, self.retained = client_id, session_seconds, retained
