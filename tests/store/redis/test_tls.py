"""`rediss://` checks the certificate's name. Run this with redis-py 5 too, which by itself does not."""

import subprocess

import pytest

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.redis import RedisStore
from tests.support.servers import RedisServer, program


@pytest.fixture(scope="module")
def misnamed():
    """The URL of a server whose certificate is trusted, but is for another name."""
    server = RedisServer(tls=True)
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=other.invalid"
    files = "-addext subjectAltName=DNS:other.invalid -keyout key.pem -out certificate.pem"
    command = [program("openssl"), *request.split(), *files.split()]
    subprocess.run(command, cwd=server.folder, check=True, capture_output=True)
    with server:
        yield server.url


@pytest.mark.parametrize("options", ["", "&ssl_cert_reqs=required", "&ssl_cert_reqs=CERT_REQUIRED"])
def test_a_certificate_for_another_name_is_refused(misnamed, options):
    with pytest.raises(StoreError, match=r"not trusted.*host name") as raised:
        RedisStore(misnamed + options, "app").run("r")
    assert not isinstance(raised.value, StoreUnavailableError)


@pytest.mark.parametrize("options", ["&ssl_check_hostname=false", "&ssl_cert_reqs=none", "&ssl_cert_reqs=CERT_NONE"])
def test_the_url_can_turn_the_check_off(misnamed, options):
    assert RedisStore(misnamed + options, "app").run("r") is None


def test_a_certificate_for_the_right_name_is_accepted():
    with RedisServer(tls=True) as server:
        assert RedisStore(server.url, "app").run("r") is None
