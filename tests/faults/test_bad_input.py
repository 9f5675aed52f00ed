"""Limits, addresses and mail, through a real app."""

import json
import socket
import subprocess
import sys

import pytest
import redis

from nbtasks.exceptions import ConfigurationError, StoreError
from tests.store.inspecting import connect
from tests.support import eventually
from tests.support.servers import LOOPBACK, RedisServer, free_port, shared
from tests.support.tasks import add
from tests.support.workers import ROOT, Fleet

CAPPED = """
import functools, itertools, mmap, pickle, resource, sys
from nbtasks import App, chain, group
from nbtasks.exceptions import LimitExceededError
from tests.support.tasks import identity

def doubled(times, start, join):
    return functools.reduce(lambda half, _: join(half), range(times), start)

app, one = App(broker=sys.argv[1]), identity.si(1)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    eval(sys.argv[2]).delay()
except LimitExceededError as error:
    print(error, len(app.runs()))
"""


@pytest.mark.parametrize(
    ("kind", "canvas", "setting"),
    [
        ("sqlite", "doubled(60, one, lambda half: group(half, half))", "max_steps"),
        ("sqlite", "doubled(60, one, lambda half: half | half)", "max_steps"),
        ("sqlite", "identity.each(range(10**12))", "max_steps"),
        ("sqlite", "group(itertools.repeat(one))", "max_steps"),
        ("sqlite", "doubled(20_000, one, lambda inner: group(one | inner))", "max_nesting"),
        ("sqlite", "identity.s(pickle.PickleBuffer(mmap.mmap(-1, 5 << 30, prot=mmap.PROT_READ)))", "max_value_size"),
        ("redis", "identity.s('x' * (600 << 20))", "max_value_size"),
        ("redis", "identity.s(['x' * (1 << 20)] * 100_000)", "max_value_size"),
        ("redis", "identity.s(doubled(60, ['x' * 1000], lambda half: [half, half]))", "max_value_size"),
    ],
)
def test_a_limit_is_refused_within_a_cap_on_memory_and_time(kind, canvas, setting, tmp_path):
    with Fleet(kind, tmp_path, redis=shared(RedisServer)) as fleet:
        command = [sys.executable, "-c", CAPPED, fleet.settings["broker_url"], canvas]
        done = subprocess.run(command, env=fleet.environment(), cwd=ROOT, capture_output=True, text=True)
    assert setting in done.stdout and done.stdout.endswith(" 0\n"), (done.returncode, done.stderr[-500:])


def everything_said(error):
    return "" if error is None else f"{error!r} {everything_said(error.__cause__ or error.__context__)}"


@pytest.fixture(scope="module")
def guarded():
    with RedisServer(password="right") as server:
        yield server


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("rdis://:hunter2@{dead}", "must begin with redis://"),
        ("hunter2@{dead}", "must begin with redis://"),
        ("redis://:hunter2@{dead}/first", "URL cannot be used"),
        ("redis://:hunter2/x@{dead}", "URL cannot be used"),
        ("redis://:hunter2@{dead}", "cannot be used for now"),
        ("redis://:hunter2@{silent}?socket_timeout=0.01", "cannot be used for now"),
        ("redis://:hunter2@{guarded}", "refused the login"),
        ("redis://{guarded}?password=hunter2", "refused the login"),
        ("redis://{guarded}", "refused the login"),
        ("amqp://guest:hunter2@{dead}//", "cannot be used for now"),
        ("sqlite:///{file}/store", "cannot be kept in"),
    ],
)
def test_an_address_that_cannot_be_used_fails_the_send_and_shows_no_password(make_app, guarded, url, said):
    with socket.create_server((LOOPBACK, 0)) as silent:
        ports = {"dead": free_port(), "silent": silent.getsockname()[1], "guarded": guarded.port}
        url = url.format(file=__file__, **{name: f"{LOOPBACK}:{port}" for name, port in ports.items()})
        with pytest.raises((StoreError, ConfigurationError), match=said) as raised:
            app = make_app(broker=url, broker_connection_timeout=0.05)
            add.delay(1, 2)
    assert "hunter2" not in f"{everything_said(raised.value)} {app!r} {app.conf!r}"


LETTERS = [
    *("", "[]", "{}", "null", "[" * 100_000),
    *map(json.dumps, [{"command": "terminate"}, {"command": "terminate", "run": [], "steps": [[]]}, {"command": []}]),
    *map(json.dumps, [{"command": "ping", "reply": 5}, {"command": "pool_grow", "arguments": {"n": "many"}}]),
]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_malformed_mail_is_set_aside_and_the_worker_still_answers(kind, tmp_path):
    with Fleet(kind, tmp_path, redis=shared(RedisServer)) as fleet:
        worker, app = fleet.worker(), fleet.app()
        [box] = [listed.id for listed in fleet.store.workers()]
        if kind == "redis":
            with redis.Redis.from_url(fleet.redis.url) as client:
                client.rpush(f"{app.conf.key_prefix}:/mail:{box}", b"\xff")
        else:
            with connect(tmp_path / "store") as database:
                database.execute("INSERT INTO mail VALUES (NULL, ?, CAST(x'ff' AS TEXT), 9e99)", [box])
        for letter in LETTERS:
            fleet.store.post(box, letter)
        eventually(app.control.ping, 20)
        assert "Set aside" in worker.log
        assert add.delay(1, 2).get(60) == 3
