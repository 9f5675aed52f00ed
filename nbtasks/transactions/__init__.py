"""Holding a send back until a database transaction has committed.

sends.py       a held send, and making all of a commit's
finding.py     which open transaction a send belongs to
dbapi.py       `transaction`, for a plain connection
django.py      Django's `atomic` blocks
sqlalchemy.py  SQLAlchemy's sessions
"""
