"""A Flask application with a factory, written for Celery."""

from celery import Celery, Task
from flask import Flask


def make_celery(flask_app):
    class InAppContext(Task):
        def __call__(self, *args, **kwargs):
            with flask_app.app_context():
                return self.run(*args, **kwargs)

    celery_app = Celery(flask_app.name, task_cls=InAppContext)
    celery_app.config_from_object(flask_app.config["CELERY"])
    celery_app.set_default()
    flask_app.extensions["celery"] = celery_app
    return celery_app


def create_app():
    from shop.views import orders

    flask_app = Flask(__name__)
    flask_app.config.from_mapping(
        CURRENCY="EUR",
        CELERY={
            "broker_connection_retry_on_startup": True,
            "task_routes": {"shop.tasks.total": {"queue": "sums"}},
            "beat_schedule": {"stock": {"task": "shop.tasks.count_stock", "schedule": 0.2}},
        },
    )
    flask_app.config.from_prefixed_env()
    make_celery(flask_app)
    flask_app.register_blueprint(orders)
    return flask_app
