"""Celery's settings that nbtasks does not have, and their spellings from before Celery 4.

Each either has no effect on where, when or how often a task runs, and is dropped with a warning, or is refused unless
its value asks for what nbtasks does anyway.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from nbtasks.core import quantities
from nbtasks.exceptions import ConfigurationError, suggestion

# These tune a result backend, events or remote control, by the start of their names.
_FAMILIES_WITHOUT_EFFECT: Final = (
    "arangodb_", "azureblockblob_", "cache_backend", "cassandra_", "control_", "cosmosdbsql_", "couchbase_",
    "database_", "elasticsearch_", "event_", "gcs_", "mongodb_", "s3_",
)  # fmt: skip
WITHOUT_EFFECT: Final = frozenset(
    """accept_content override_backends security_digest
    beat_enable_remote_control beat_logfile beat_max_loop_interval beat_remote_control_max_tick_age
    beat_schedule_filename beat_sync_every
    broker_channel_error_retry broker_connection_max_retries broker_connection_retry broker_connection_retry_on_startup
    broker_failover_strategy broker_heartbeat broker_heartbeat_checkrate broker_native_delayed_delivery_queue_type
    broker_pool_acquire_timeout broker_pool_limit
    redis_backend_credential_provider redis_backend_health_check_interval redis_client_name redis_db redis_host
    redis_max_connections redis_password redis_port redis_retry_on_timeout redis_socket_connect_timeout
    redis_socket_keepalive redis_socket_timeout redis_username
    result_accept_content result_backend_always_retry result_backend_base_sleep_between_retries_ms
    result_backend_max_retries result_backend_max_sleep_between_retries_ms result_backend_thread_safe result_cache_max
    result_chord_expires result_chord_join_timeout result_chord_retry_interval result_compression result_exchange
    result_exchange_type result_extended result_failure_expires result_persistent result_serializer
    task_compression task_create_missing_queue_type task_default_delivery_mode task_default_queue_type task_protocol
    task_publish_retry task_publish_retry_policy task_remote_tracebacks task_repr_maxlevels task_send_sent_event
    task_store_eager_result task_store_errors_even_if_ignored task_track_started
    worker_agent worker_autoscaler worker_cancel_long_running_tasks_on_connection_loss
    worker_deduplicate_successful_tasks worker_detect_quorum_queues worker_disable_prefetch
    worker_enable_prefetch_count_reduction worker_enable_remote_control worker_enable_soft_shutdown_on_idle
    worker_eta_task_limit worker_hijack_root_logger worker_log_color worker_log_datefmt worker_log_format
    worker_lost_wait worker_max_memory_per_child worker_pool_putlocks worker_pool_restarts worker_pool_start_method
    worker_prefetch_multiplier worker_proc_alive_timeout worker_redirect_stdouts worker_redirect_stdouts_level
    worker_send_task_events worker_soft_shutdown_timeout worker_state_db worker_task_log_datefmt worker_task_log_format
    worker_timer worker_timer_precision""".split()  # noqa: SIM905
)


def has_no_effect(name: str) -> bool:
    return name in WITHOUT_EFFECT or name.startswith(_FAMILIES_WITHOUT_EFFECT)


class Refusal(NamedTuple):
    is_harmless: Callable[[Any, str], bool]  # given the value and the broker's URL
    advice: str


def _is_off(value: Any, broker: str) -> bool:
    return not value or str(value).strip().lower() in ("0", "false", "no", "off")


def _is_on(value: Any, broker: str) -> bool:
    return not _is_off(value, broker)


def _is_one_of(*harmless: str) -> Callable[[Any, str], bool]:
    return lambda value, broker: not value or str(value).replace(":", ".") in harmless


def _is_the_broker(value: Any, broker: str) -> bool:
    return not value or value == broker


_IN_THE_URL: Final = "Write it into broker_url."


def _url_has(part: str, *defaults: str) -> Callable[[Any, str], bool]:
    """In Celery too, a part of the URL wins over the setting for that part."""

    def is_harmless(value: Any, broker: str) -> bool:
        return not value or str(value) in defaults or bool(str(getattr(urlsplit(broker), part) or "").strip("/"))

    return is_harmless


_FOR_TLS: Final = "For TLS, use a rediss:// or amqps:// URL, with options such as ?ssl_ca_certs=FILE."
_FOR_SIGNING: Final = "Messages are not signed with certificates. Set `secret`, which also encrypts them."
_FOR_RETRIES: Final = "A step that fails or passes its time limit is not delivered again. Use autoretry_for."

# The command line and the router give this advice too.
FOR_PRIORITIES: Final = "Every queue has priorities, and 0 is first, where RabbitMQ has it last. Turn yours round."
FOR_POOLS: Final = "Executors are processes. For many steps at once, give a task concurrency=, as in concurrency=100."
FOR_SCHEDULERS: Final = "The entries are those of beat_schedule and add_periodic_task, and no others would be sent."
DEFAULT_SCHEDULERS: Final = ("celery.beat.PersistentScheduler", "celery.beat.Scheduler")

REFUSED: Final = {
    "beat_cron_starting_deadline": Refusal(
        lambda value, broker: False, "After downtime an entry fires once. Its task can look at request.scheduled_at."
    ),
    "beat_scheduler": Refusal(_is_one_of(*DEFAULT_SCHEDULERS), FOR_SCHEDULERS),
    "broker_host": Refusal(_url_has("hostname"), _IN_THE_URL),
    "broker_login_method": Refusal(_is_one_of("PLAIN", "AMQPLAIN"), "Put a user and a password into broker_url."),
    "broker_password": Refusal(_url_has("password", "guest"), _IN_THE_URL),
    "broker_port": Refusal(_url_has("port", "5672", "6379"), _IN_THE_URL),
    "broker_read_url": Refusal(_is_the_broker, "Senders and workers share one broker_url."),
    "broker_transport": Refusal(lambda value, broker: not value or f"{value}://" in f"py{broker}", _IN_THE_URL),
    "broker_use_ssl": Refusal(_is_off, _FOR_TLS),
    "broker_user": Refusal(_url_has("username", "guest"), _IN_THE_URL),
    "broker_vhost": Refusal(_url_has("path", "/"), _IN_THE_URL),
    "broker_write_url": Refusal(_is_the_broker, "Senders and workers share one broker_url."),
    "redis_backend_use_ssl": Refusal(_is_off, _FOR_TLS),
    "security_cert_store": Refusal(_is_off, _FOR_SIGNING),
    "security_certificate": Refusal(_is_off, _FOR_SIGNING),
    "security_key": Refusal(_is_off, _FOR_SIGNING),
    "security_key_password": Refusal(_is_off, _FOR_SIGNING),
    "task_acks_on_failure": Refusal(_is_on, _FOR_RETRIES),
    "task_acks_on_failure_or_timeout": Refusal(_is_on, _FOR_RETRIES),
    "task_acks_on_timeout": Refusal(_is_on, _FOR_RETRIES),
    "task_allow_error_cb_on_chord_header": Refusal(_is_off, "Put the errback on the header too, with link_error."),
    "task_annotations": Refusal(_is_off, "Give those options to the tasks' decorators, or to their base class."),
    "task_create_missing_queue_exchange_type": Refusal(
        _is_one_of("direct", "topic"), "A step runs once, so an exchange is 'direct' or 'topic'."
    ),
    "task_inherit_parent_priority": Refusal(_is_off, "Give the priority to the whole canvas, or to each send."),
    "task_queue_max_priority": Refusal(_is_off, FOR_PRIORITIES),
    "task_reject_on_worker_lost": Refusal(
        _is_on, "Give reject_on_worker_lost=False to the tasks, or their base class."
    ),
    "task_retry_on_worker_lost": Refusal(_is_off, "With task_acks_late, a step whose worker is lost starts again."),
    "worker_consumer": Refusal(_is_one_of("celery.worker.consumer.Consumer"), "A worker has no consumer class."),
    "worker_direct": Refusal(_is_off, "Give each worker a queue of its own with -Q."),
    "worker_disable_rate_limits": Refusal(_is_off, "Take the limits off the tasks, or use app.control.rate_limit."),
    "worker_pool": Refusal(
        _is_one_of("prefork", "processes"), f"{FOR_POOLS} For one at a time, set worker_concurrency to 1."
    ),
}


def check_harmless(name: str, value: Any, broker: str | None) -> None:
    """The message leaves the value out, since it may be a password."""
    refusal = REFUSED[name]
    if value is not None and not refusal.is_harmless(value, broker or ""):
        raise ConfigurationError(f"nbtasks cannot honour Celery's setting {name!r}. Remove it. {refusal.advice}")


KEY_PREFIX: Final = "global_keyprefix"
_REFUSED_TRANSPORT_OPTIONS: Final = {
    "master_name": "Redis Sentinel is not supported.",
    "sentinel_kwargs": "Redis Sentinel is not supported.",
    "credential_provider": "Put a user and a password into the URL.",
}


def transport_options(value: Any) -> dict[str, Any]:
    """Of these only `global_keyprefix` says where a task goes. The rest tune connections and redelivery."""
    if not isinstance(value, Mapping):
        raise ValueError("a dict")
    for name in value:
        if name in _REFUSED_TRANSPORT_OPTIONS:
            raise ValueError(f"without {name!r}. {_REFUSED_TRANSPORT_OPTIONS[name].rstrip('.')}")
        if name != KEY_PREFIX and suggestion(str(name).lower(), [KEY_PREFIX, "key_prefix"], likeness=0.8):
            raise ValueError(f"spelled with {KEY_PREFIX!r}, and has {name!r}")
    options = dict(value)
    if isinstance(options.get(KEY_PREFIX), bytes):
        options[KEY_PREFIX] = options[KEY_PREFIX].decode()
    quantities.text(options.get(KEY_PREFIX) or "")
    return options


_IRREGULAR_OLD_NAMES: Final = {
    "result_cache_max": "CELERY_MAX_CACHED_RESULTS",
    "result_expires": "CELERY_TASK_RESULT_EXPIRES",
    "task_compression": "CELERY_MESSAGE_COMPRESSION",
    "task_eager_propagates": "CELERY_EAGER_PROPAGATES_EXCEPTIONS",
    "task_protocol": "CELERY_TASK_PROTOCOL",
    "task_publish_retry": "CELERY_TASK_PUBLISH_RETRY",
    "task_publish_retry_policy": "CELERY_TASK_PUBLISH_RETRY_POLICY",
    "task_send_sent_event": "CELERY_SEND_TASK_SENT_EVENT",
    "task_serializer": "CELERY_TASK_SERIALIZER",
    "task_soft_time_limit": "CELERYD_TASK_SOFT_TIME_LIMIT",
    "task_time_limit": "CELERYD_TASK_TIME_LIMIT",
    "worker_direct": "CELERY_WORKER_DIRECT",
    "worker_disable_rate_limits": "CELERY_DISABLE_RATE_LIMITS",
    "worker_enable_remote_control": "CELERY_ENABLE_REMOTE_CONTROL",
    "worker_lost_wait": "CELERYD_WORKER_LOST_WAIT",
    "worker_redirect_stdouts": "CELERY_REDIRECT_STDOUTS",
    "worker_redirect_stdouts_level": "CELERY_REDIRECT_STDOUTS_LEVEL",
    "worker_send_task_events": "CELERY_SEND_EVENTS",
}
_OLD_PREFIXES: Final = {"beat": "CELERYBEAT", "broker": "BROKER", "task": "CELERY", "worker": "CELERYD"}


def old_names(names: Iterable[str]) -> dict[str, str]:
    """Celery's settings by their old spellings, which Celery 5 still reads."""
    found = {"ENABLE_UTC": "enable_utc"}
    for name in names:
        family, _, rest = name.partition("_")
        regular = f"{_OLD_PREFIXES[family]}_{rest}" if family in _OLD_PREFIXES else f"CELERY_{name}"
        found[_IRREGULAR_OLD_NAMES.get(name, regular.upper())] = name
    return found
