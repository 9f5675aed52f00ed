"""What users import to join nbtasks to other tools.

celery/          steps that run on an existing Celery fleet
dask/            an app's steps on a Dask cluster
dbapi.py         `transaction`, for sending on commit with a plain connection
transactions.py  `SendAfterCommitError`
joblib.py        joblib's backend "nbtasks"; `joblib_calls.py` makes its steps
pytest.py        fixtures for testing workflows on real workers
"""
