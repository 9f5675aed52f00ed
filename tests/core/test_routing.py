import re

import pytest
from kombu import Exchange, Queue, binding

from nbtasks import App, group
from nbtasks.core.routing import topic_matches
from nbtasks.exceptions import ConfigurationError, RoutingError
from tests.support.tasks import delivery


def by_size(name, args, kwargs, options, task=None, **more):
    return {"queue": "big"} if args and args[0] > 10 else None


@pytest.mark.parametrize(
    ("routes", "reason"),
    [
        ({"feeds.load": "q"}, "name 'feeds.load'"),
        ({"feeds.*": {"queue": "q"}}, "glob 'feeds.*'"),
        ({"*": "other", "feeds.load": "q"}, "name 'feeds.load'"),
        ({re.compile(r"(web|feeds)\."): {"queue": Queue("q")}}, "regex"),
        ([("web.*", "other"), ("feeds.*", "q"), ("*", "other")], "glob 'feeds.*'"),
        (([("feeds.*", {"queue": "q"})],), "glob"),
        ((by_size, {"feeds.load": "q"}), "name"),
        (lambda name, *args, **kwargs: "q", "function"),
        ('{"feeds.*": "q"}', "glob"),
    ],
)
def test_every_form_of_task_routes(routes, reason):
    route = App(task_routes=routes, set_as_current=False).router.explain("feeds.load")
    assert route.queue == "q"
    assert reason in route.reason


def test_a_router_function_sees_each_steps_arguments(app):
    app.conf.task_routes = (f"{__name__}.by_size",)
    assert [told["queue"] for told in ~delivery.each([1, 100])] == ["default", "big"]


def test_the_nearest_option_wins(app):
    own = app.task(queue="own", priority=2, bind=True)(lambda self, *args: self.request.delivery_info["queue"])
    app.conf.update(task_default_queue="plain", task_routes={own.name: "routed"})
    assert delivery.delay().get(60)["queue"] == "plain"
    assert own.delay().get(60) == "own"
    assert own.s().set(queue="signature").delay().get(60) == "signature"
    assert own.s().set(queue="signature").apply_async(queue="call").get(60) == "call"
    assert group(own.s().set(queue="member"), own.s()).apply_async(queue="call").get(60) == ["member", "call"]
    assert ~own.map([1]) == ["own"]


def test_routes_changed_in_place_apply(app):
    app.conf.task_routes = {}
    assert app.router.explain(delivery).queue == "default"
    app.conf.task_routes["delivery"] = "later"
    assert app.router.explain(delivery).queue == "later"


def test_exchanges_deliver_to_the_first_queue_that_matches(app):
    media, logs = Exchange("media", type="topic"), Exchange("logs")
    app.conf.task_queues = [
        Queue("video", media, "video.#"),
        Queue("large", [binding(media, routing_key="*.large"), binding(logs, routing_key="error")]),
    ]
    app.conf.task_routes = {"delivery": {"exchange": "media", "routing_key": "video.large"}}
    told = delivery.delay().get(60)
    assert (told["queue"], told["exchange"], told["routing_key"]) == ("video", "media", "video.large")
    assert app.router.explain(delivery, routing_key="image.large").queue == "large"
    assert app.router.explain(delivery, exchange=logs, routing_key="error").queue == "large"
    with pytest.raises(RoutingError, match=r"'image\.small'.*no queue"):
        delivery.apply_async(routing_key="image.small")


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("a.*", ["a.b", "a."], ["a", "a.b.c"]),
        ("a.#", ["a", "a.b.c"], ["ab", "b.a"]),
        ("#", ["", "a.b"], []),
        ("#.c.#.e", ["c.e", "a.c.d.d.e"], ["c", "c.e.f"]),
        ("*", ["a"], ["", "a.b"]),
        ("a*", ["a*"], ["ab"]),
    ],
)
def test_topics_match_as_in_amqp(pattern, matching, other):
    assert [key for key in matching + other if topic_matches(pattern, key)] == matching


def test_a_queue_that_is_not_declared_can_be_refused(app):
    app.conf.update(task_queues=[Queue("heavy")], task_create_missing_queues=False)
    with pytest.raises(RoutingError, match="Did you mean 'heavy'"):
        delivery.apply_async(queue="heavvy")
    app.conf.task_routes = {"delivery": {"qeue": "heavy"}}
    with pytest.raises(ConfigurationError, match="Did you mean 'queue'"):
        delivery.delay()
