"""Reading an AMQP URL."""

import contextlib
import ssl
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from kombu.utils.url import parse_url

from nbtasks.exceptions import StoreError

TLS_OPTIONS: Final = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}


class Endpoint(NamedTuple):
    options: dict[str, Any]  # for `kombu.Connection`
    tls_files: dict[str, str]  # by the URL's option
    name: str  # for people: holds no password

    def __repr__(self) -> str:
        return self.name


def read_url(url: str) -> Endpoint:
    with contextlib.suppress(ValueError, KeyError, AttributeError):
        return _read(url)
    # Raised here, where it does not carry an error that quotes the URL.
    raise StoreError(
        "The AMQP URL cannot be used. Write it as amqp://user:password@host:5672/vhost, and percent-encode "
        f"the password. Only amqps:// takes options: {', '.join(sorted(TLS_OPTIONS))}."
    )


def _read(url: str) -> Endpoint:
    parts, given = urlsplit(url), parse_url(url)
    tls = given.pop("ssl", {})
    options = {key: given.pop(key) for key in ("hostname", "port", "userid", "password", "virtual_host")}
    # After an "@" that comes this late, a piece of the password would be taken for the host.
    if "@" in parts.path + parts.query + parts.fragment or ";" in (parts.hostname or ""):
        raise ValueError
    if given.keys() - {"transport"} or tls.keys() - TLS_OPTIONS:
        raise ValueError
    if parts.scheme == "amqps":  # kombu's default would check no certificate
        options["ssl"] = {key.removeprefix("ssl_"): file for key, file in tls.items()}
        options["ssl"].update(cert_reqs=ssl.CERT_REQUIRED, server_hostname=parts.hostname or "localhost")
    elif tls:
        raise ValueError
    return Endpoint(options, tls, f"RabbitMQ at {parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
