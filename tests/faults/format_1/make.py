"""How the two stores beside this file were made: `python -m tests.faults.format_1.make`.

They stand for what users have on disk, so they are not made again. A new format gets a folder of its own.
"""

import io
import json
import socket
import tempfile
from pathlib import Path

import apsw.shell
import redis

from nbtasks import group
from tests.store.inspecting import connect
from tests.support import eventually
from tests.support.tasks import add, identity, mul, xsum
from tests.support.workers import ROOT, Fleet

HERE = Path(__file__).parent
SETTINGS = {"key_prefix": "fixture", "result_expires": 0}


def fill(fleet):
    """A finished run, and one whose process has ended with its second half still queued."""
    app = fleet.app()
    worker = fleet.worker(name="old")
    finished = (group(add.s(1, 2), identity.s([1] * 1500) | xsum.s()) | xsum.s()).apply_async(task_id="finished")
    finished.get(60)
    canvas = add.s(1, 2) | group(mul.s(10).set(queue="unserved"), add.s(1)) | xsum.s()
    parcel = app._engine.sender().prepare(canvas.set(task_id="interrupted"))
    app._engine.sender().submit(parcel)
    run = parcel.run.id
    eventually(lambda: fleet.store.run(run).open == 3)
    worker.signal()
    worker.wait()
    # It passes to the local workers of a process that is long gone.
    fleet.store.pause(run, "token")
    fleet.store.unpause(run, "token", "4242-1.", parcel.run.context)


def sql(folder):
    with connect(folder) as database:
        database.execute("DELETE FROM mail_waiters; UPDATE runs SET listeners = ''")
        pragmas = "page_size", "auto_vacuum", "journal_mode", "user_version"
        lines = [f"PRAGMA {name} = {database.pragma(name)};" for name in pragmas]
        dump = io.StringIO()
        apsw.shell.Shell(stdout=dump, db=database).process_command(".dump")
    # The dump's comments name the user, the host and the path.
    return [*lines, *(line for line in dump.getvalue().splitlines() if not line.startswith("--"))]


def commands(url):
    """One command a line, as JSON. Each character of a word stands for one byte."""
    with redis.Redis.from_url(url) as client:
        for key in sorted(key for key in client.scan_iter() if client.ttl(key) == -1):
            kind = client.type(key)
            if kind == b"string":
                found = [(b"SET", key, client.get(key))]
            elif kind == b"hash":
                found = [(b"HSET", key, *pair) for pair in sorted(client.hgetall(key).items())]
            else:
                scored = client.zrange(key, 0, -1, withscores=True)
                found = [(b"ZADD", key, b"%r" % score, member) for member, score in scored]
            yield from (json.dumps([word.decode("latin-1") for word in words]) for words in found)


def main():
    for kind, name in ("sqlite", "sqlite.sql"), ("redis", "redis.jsonl"):
        with tempfile.TemporaryDirectory() as folder, Fleet(kind, folder, **SETTINGS) as fleet:
            fill(fleet)
            text = "\n".join(sql(fleet.folder / "store") if kind == "sqlite" else commands(fleet.redis.url)) + "\n"
        for private in folder, str(ROOT), socket.gethostname():
            assert private not in text and private.encode().hex().upper() not in text
        (HERE / name).write_text(text)


if __name__ == "__main__":
    main()
