"""Ways in from other tools: Django, SQLAlchemy, Celery and pytest."""
