"""Looking under a key prefix that an app no longer uses."""

import contextlib

import redis

from nbtasks.store.redis.connection import Server, start_of_keys


def may_have_left_runs(url: str, earlier: str, prefix: str) -> bool:
    """Whether `earlier` has runs, and either nothing has opened them since format 1 or `prefix` is new here.

    It opens no store, which would move that store to today's format under whoever still uses it.
    """
    connection = Server(url, prefix).connection()

    def ask(verb: str, prefix: str, key: bytes) -> object:
        connection.send_command(verb, start_of_keys(prefix) + key)
        return connection.read_response()

    try:
        with contextlib.suppress(redis.RedisError):  # the store says what is wrong; a site may see only its own keys
            if ask("EXISTS", earlier, b"runs"):
                return ask("GET", earlier, b"format") == b"1" or not ask("EXISTS", prefix, b"format")
        return False
    finally:
        connection.disconnect()
