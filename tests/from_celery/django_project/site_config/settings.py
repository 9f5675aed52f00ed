from celery.schedules import crontab

SECRET_KEY = "only for tests"
INSTALLED_APPS = ["orders"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.sqlite3"}}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
TIME_ZONE = "Asia/Tokyo"
USE_TZ = True

# The deployment names the real broker in the environment.
CELERY_BROKER_URL = "redis+socket://no-such-folder/redis.sock"
CELERY_BROKER_TRANSPORT_OPTIONS = {"global_keyprefix": "site:", "visibility_timeout": 7200}
CELERY_ACCEPT_CONTENT = ["json"]
CELERY_TASK_SERIALIZER = "json"
CELERY_TASK_TRACK_STARTED = True
CELERY_TASK_TIME_LIMIT = 30 * 60
CELERY_BEAT_SCHEDULE = {"nightly": {"task": "orders.tasks.report", "schedule": crontab(minute=0, hour=3)}}

CELERY_SHIPPING_NOTE = "shipped"  # the project's own
