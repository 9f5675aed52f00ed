"""Dramatiq has no chord that hands a group's results on."""

import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.contenders import command

broker = RedisBroker(url=os.environ["BENCH_BROKER"])
broker.add_middleware(Results(backend=RedisBackend(url=os.environ["BENCH_REDIS"])))
dramatiq.set_broker(broker)
WAIT = {"block": True, "timeout": 120_000}


@dramatiq.actor(store_results=True)
def inc(x):
    return x + 1


def workers():
    return command("dramatiq", __name__, "--processes", "2")


def one(x):
    return inc.send(x).get_result(**WAIT)


def group(n):
    return list(dramatiq.group([inc.message(i) for i in range(n)]).run().get_results(**WAIT))


def chain(n):
    return dramatiq.pipeline([inc.message(0), *(inc.message() for _ in range(n - 1))]).run().get_result(**WAIT)
