"""What only the Redis store has: a server, a connection, and keys."""

import contextlib
import re
import socket
import threading
import time
import traceback

import pytest
import redis

from nbtasks.core.plan import QUEUED, REVOKED, SUCCESS, TRANSIENT
from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.records import CANCELLED, OUTPUT, Event
from nbtasks.store.redis import RedisStore
from tests.store.driving import DAY, MANY, ONE, Driver, chain, fan, outcome, step
from tests.support.servers import LOOPBACK, RedisServer, free_port

PASSWORD = "s3cr/et@:#"


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def store(server, clock):
    return RedisStore(server.url, "app", clock)


def refusal(url):
    """The whole traceback of a lasting error."""
    with pytest.raises(StoreError) as caught:
        RedisStore(url, "app").run("r")
    assert not isinstance(caught.value, StoreUnavailableError)
    assert caught.value.__context__ is None
    return "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    "options", [{"password": PASSWORD}, {"password": PASSWORD, "user": "me"}, {"unix": True}, {"tls": True}], ids=str
)
def test_it_works_over_every_kind_of_connection(options):
    with RedisServer(**options) as server:
        store = RedisStore(server.url.replace("unix:", "redis+socket:"), "app")
        drive = Driver(store)
        drive.send([step(1), step(waits=1, delay=0.01)], blobs={"big": bytes(3_000_000)})
        for _ in range(2):
            while not (claims := store.finish_and_claim("a", [], ONE, 1)):
                pass
            drive.finish(*claims)
        assert (store.wait("r", 1, 30)[0].state, store.blob("big")) == (SUCCESS, bytes(3_000_000))
        store.forget("r")
        assert "s3cr" not in store.location


@pytest.mark.parametrize("login", ["", ":s3cr@", "nobody:s3cr@"])
def test_a_wrong_login_is_refused_without_its_password(login):
    with RedisServer(password="right") as server:
        message = refusal(f"redis://{login}{LOOPBACK}:{server.port}")
    assert "refused the login" in message and "s3cr" not in message


@pytest.mark.parametrize("url", ["redis://:s3cr/et@{}", "redis://{}/s3cr@x", "redis://{}/one", "redis://{}?no=s3cr"])
def test_a_malformed_url_is_refused_without_its_password(server, url):
    message = refusal(url.format(f"{LOOPBACK}:{server.port}"))
    assert "percent-encode" in message and "s3cr" not in message


def test_an_unknown_certificate_is_refused():
    with RedisServer(tls=True) as server:
        assert "ssl_ca_certs" in refusal(server.url.partition("?")[0])


def test_a_user_needs_only_the_keys_under_the_prefix(server, client):
    client.execute_command("ACL SETUSER me on >pw ~app:* +@all -@admin -@dangerous")
    url = server.url.replace("//", "//me:pw@")
    assert "+info" in refusal(url)
    client.execute_command("ACL SETUSER me +info")
    drive = Driver(RedisStore(url, "app"))
    drive.send(chain(2))
    assert len(drive.work()) == 2


def test_a_server_that_could_evict_a_run_is_refused(server, client):
    client.config_set("maxmemory", "100mb")
    client.config_set("maxmemory-policy", "allkeys-lru")
    assert "noeviction" in refusal(server.url)
    client.config_set("maxmemory-policy", "volatile-lru")
    drive = Driver(RedisStore(server.url, "app"))
    drive.send(chain(2), blobs={"code": b"x"})
    assert [key for key in client.scan_iter() if client.ttl(key) != -1] == []


def test_a_newer_format_is_refused_untouched(server, client):
    client.set("app:/format", 3)
    assert "format 3" in refusal(server.url)
    assert (client.keys(), client.get("app:/format")) == ([b"app:/format"], b"3")


def test_a_server_that_is_absent_or_silent_is_unavailable():
    with socket.create_server((LOOPBACK, 0)) as silent:
        for port in free_port(), silent.getsockname()[1]:
            with pytest.raises(StoreUnavailableError, match=str(port)):
                RedisStore(f"redis://{LOOPBACK}:{port}?socket_timeout=0.01", "app").run("r")


def test_no_prefix_or_name_reaches_another_s_keys(server):
    names = [("a", "b:/run:c"), ("a:/run:b", "c"), ("a:%2Frun:b", "c"), ("a", "\0"), ("a", "%00")]
    for position, (prefix, run) in enumerate(names):
        Driver(RedisStore(server.url, prefix)).send(chain(position + 1), run)
    assert [RedisStore(server.url, prefix).run(run).total for prefix, run in names] == [1, 2, 3, 4, 5]


def test_a_run_goes_on_after_the_server_is_killed():
    with RedisServer(append_only=True) as server:
        drive = Driver(RedisStore(server.url, "app"))
        drive.send(chain(3))
        claim = drive.claim()
        server.kill()
        with pytest.raises(StoreUnavailableError):
            drive.finish(claim)
        server.start()
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with contextlib.suppress(StoreUnavailableError):  # while it loads
                drive.finish(claim)
                break
        assert [claim.number for claim in drive.work()] == [1, 2]


class Proxy:
    """Passes requests on, one connection at a time. While `cuts` lasts, it hangs up on a script's reply."""

    def __init__(self, port, edit=bytes):
        self.listener, self.cuts, self.edit = socket.create_server((LOOPBACK, 0)), 0, edit
        self.url = f"redis://{LOOPBACK}:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, args=[port], daemon=True).start()

    def serve(self, port):
        with contextlib.suppress(OSError):
            while True:
                with self.listener.accept()[0] as near, socket.create_connection((LOOPBACK, port)) as far:
                    while request := near.recv(1 << 20):
                        far.sendall(request)
                        reply = far.recv(1 << 20)
                        if self.cuts and b"EVAL" in request:
                            self.cuts -= 1
                            break
                        near.sendall(self.edit(reply))


def test_an_old_server_is_refused(server):
    proxy = Proxy(server.port, lambda reply: re.sub(rb"redis_version:\d", b"redis_version:6", reply))
    with proxy.listener:
        assert "7.0 or later" in refusal(proxy.url)


@pytest.mark.parametrize("cuts", [1, 2])
def test_a_call_whose_reply_is_lost_takes_effect_once(server, store, drive, cuts):
    drive.send(chain(1), "warm")  # loads the scripts
    drive.do()
    proxy = Proxy(server.port)
    flaky = RedisStore(proxy.url, "app")

    def lossy(call):
        flaky.run("r")
        proxy.cuts = cuts
        if cuts > 1:
            with pytest.raises(StoreUnavailableError):
                call(flaky)
        result = call(flaky)
        assert proxy.cuts == 0
        return result

    with proxy.listener:
        drive.send(fan(3))
        [claim] = lossy(lambda store: store.finish_and_claim("a", [], ONE))
        lossy(lambda store: store.report("r", 0, claim.token, [(OUTPUT, b"once")]))
        assert [it.number for it in lossy(lambda store: store.finish_and_claim("a", [outcome(claim)], ONE))] == [1]
        lossy(lambda store: store.post("box", "once"))
        assert lossy(lambda store: store.collect("box", 0)) == ["once"]
        assert lossy(lambda store: store.purge("", None)) == 2
        assert store.notes("r", [0]) == [Event(OUTPUT, 0, b"once")]


def test_a_full_server_refuses_whole_changes_and_can_be_emptied(store, drive, client):
    drive.send(chain(1), "old", blobs={"big": bytes(20_000_000)})
    drive.do()
    drive.send(chain(2))
    claim = drive.claim()
    client.config_set("maxmemory", "10mb")
    for call in (lambda: drive.finish(claim)), (lambda: drive.send(chain(1), "new")):
        with pytest.raises(StoreUnavailableError, match="maxmemory"):
            call()
    store.heartbeat("worker", "{}", ["a"], 10)
    assert (store.run("new"), store.leases(holder="a")[0].claims) == (None, [claim])
    store.forget("old")
    deadline = time.monotonic() + 60
    while client.info()["used_memory"] > 9e6 and time.monotonic() < deadline:
        time.sleep(0.01)
    drive.finish(claim)
    assert drive.states() == [SUCCESS, QUEUED]


def test_expiry_leaves_no_key_of_a_run(store, drive, client, clock):
    blobs = {str(number): b"x" for number in range(1100)}
    drive.send(fan(1200), fixed_ids={"id": 1}, blobs=blobs)
    store.put_blobs("r", 0, {"value": b"x"})
    store.put_entry("cache", "key", b"x", run="r")
    drive.do(notes=[(OUTPUT, b"hi")])
    drive.work()
    drive.send([step(interval=9)] * 2 + [step(delay=99 * DAY)] + [step(task="b")] * 1500, "left", owner="gone")
    store.finish_and_claim(
        "a", [outcome(*store.finish_and_claim("a", [], ONE._replace(lanes=["gone"])))], MANY._replace(lanes=["gone"])
    )
    with pytest.raises(AttributeError):  # a sender that fails halfway
        drive.send([step()] * 1500 + [None], "half", blobs={"code": b"x"})
    clock.ahead += 31 * DAY
    drive.tidy(gone=True)
    for name in "a", "b":
        store.retire(name)
    assert [key for key in client.scan_iter() if client.ttl(key) == -1] == [b"app:/format"]


def test_no_script_s_work_grows_with_the_run(store, drive, client):
    def longest_script(width):
        with client.monitor() as monitor:
            steps = fan(width)
            for member in steps[1:-1]:
                member.flags, member.uses = TRANSIENT, 1
            drive.send([*steps, step()])
            drive.do(used=range(1, width + 1))
            store.purge("", None)
            store.forget("r")
            store.entry("the", "end")
            longest = words = 0
            while "entries:the" not in (seen := monitor.next_command())["command"]:
                words = words + 1 if seen["client_type"] == "lua" else 0
                longest = max(longest, words)
        return longest

    assert longest_script(3300) < 1.1 * longest_script(1100)


@pytest.mark.parametrize("field", ["000000", "000001"])
def test_a_malformed_step_cancels_its_run_and_no_other(store, drive, client, caplog, field):
    drive.send(chain(3), "bad")
    drive.send(chain(2))
    client.hset("app:/run:bad", field, "garbage")
    drive.work()
    assert (drive.states(), drive.states("bad")[1:], store.queues()) == ([SUCCESS] * 2, [REVOKED] * 2, {})
    assert (store.run("bad").status, store.run("bad").open) == (CANCELLED, 0)
    assert f"step {int(field)} of run bad" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        "HSET app:/run:other m garbage",
        "DEL app:/run:other",
        "ZADD app:/lane:default 0 garbage",
        "ZADD app:/delayed 0 x",
        "RPUSH app:/chores garbage",
        "HSET app:/holds a garbage",
        "HSET app:/gates add garbage",
    ],
)
def test_other_malformed_data_is_set_aside(store, drive, client, caplog, damage):
    drive.send(chain(1), "other")
    drive.send(chain(2))
    client.execute_command(damage)
    drive.work()
    assert (drive.states(), store.runs(9)[0].id) == ([SUCCESS] * 2, "r")
    assert "Set aside" in caplog.text
