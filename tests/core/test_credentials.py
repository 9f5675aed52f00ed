"""A credential from the environment reaches neither the store nor a notebook."""

import json
import os
from pathlib import Path
from urllib.parse import quote

import pytest

from nbtasks.core import credentials
from tests.support import ended
from tests.support.kernels import Kernel

TOKEN = "tk9Zq/41xXw+7Lm0Pa3Rr8Uu5Vv2Yy6Bb1Cc4Dd7Ee0Ff3Gg="


def stored(app):
    """All that the store's files hold. They are read by another process, as closing one would drop SQLite's locks."""
    with os.popen(f"find '{app._engine.address.folder}' -type f -exec cat {{}} +") as files:
        return files.buffer.read()


@pytest.mark.parametrize(
    ("name", "value", "part"),
    [
        ("MYSQL_PWD", "sesame", None),
        ("AWS_SECRET_ACCESS_KEY", "/k3Jd8sLq0PzXv7YtB2nWm5RcHa1GfUe9OiAlSw4", None),
        ("ANYTHING", "hunter22x", None),
        ("WHATEVER", "correct horse battery staple", None),
        ("DATABASE", "postgresql://shop:p%40ssword@db/shop", "p@ssword"),
        ("HEADER", "Bearer a1b2c3d4e5f6a7b8c9d0e1f2", "a1b2c3d4e5f6a7b8c9d0e1f2"),
        ("SLACK", "https://hooks.example/services/T0/B0/x9Yz8Wv7Ut6Sr5Qp4On3", None),
    ],
)
def test_a_failure_leaves_out_a_credential_whatever_its_name(make_app, monkeypatch, name, value, part):
    monkeypatch.setenv(name, value)
    app, backwards = make_app(), (part or value)[::-1]

    @app.task
    def log_in():
        held = backwards[::-1]
        settings, attempts = {"password": held, "padding": "x" * 100_000}, 3
        print("using", held)
        try:
            raise KeyError(held)
        except KeyError as cause:
            error = PermissionError(13, f"refused {held} at /login?key={quote(held, safe='')}")
            error.settings, error.attempts = settings, attempts
            error.add_note(repr(held))
            raise error from cause

    run = ended(log_in.delay())
    error = run.result
    variables = error.__traceback__.tb_frame.f_locals
    assert (error.errno, error.attempts, variables["attempts"]) == (13, 3, 3)
    assert "left out" in repr(variables["held"]) and "left out" in repr(variables["settings"])
    assert f"refused ‹${name}›" in run.traceback
    assert run.output == f"using ‹${name}›\n"
    everything = stored(app)
    assert b"refused" in everything
    assert (part or value).encode() not in everything
    assert quote(part or value, safe="").encode() not in everything


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MODE", "production"),
        ("AWS_REGION", "us-east-1"),
        ("MAX_TOKENS", "1000000"),
        ("OUTPUT_DIR", "/data/not/made/yet"),
        ("KEY_FILE", __file__),
        ("API_URL", "https://api.example.com/v1"),
    ],
)
def test_an_ordinary_value_from_the_environment_stays_as_it_is(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert credentials.masked(f"no table in {value}") == f"no table in {value}"


def test_no_view_of_a_token_given_as_an_argument_shows_any_of_it(tmp_path):
    with Kernel(tmp_path, SERVICE=TOKEN) as kernel:
        kernel.run("%load_ext nbtasks\nimport os\ntoken = os.environ['SERVICE']")
        kernel.run(
            "@task\ndef fetch(token, fail, **options):\n"
            "    print(token)\n"
            "    if fail:\n"
            "        raise ValueError(f'bad {token}')\n"
            "    return {'used': token}"
        )
        kernel.run("flow = group(fetch.s(token, False), fetch.s(token.encode(), True, headers={'key': token}))")
        cells = [
            kernel.run(code, may_fail=True)
            for code in (
                "flow",
                "print(flow, flow.to_graphviz().source)",
                "run = flow.delay(); run.get()",
                "run",
                "run[0]",
                "print(repr(run[0]), run[1].traceback, run.output)",
                "run.to_dataframe()[['label', 'args', 'kwargs', 'error', 'output']]",
                "fetch.delay(token, 1, 2, 3)",
                "app.add_periodic_task(3600, fetch.s(token, False)); app.schedule",
            )
        ]
        view = cells[3]
        for request in {"steps": {}}, {"step": 2}:
            kernel.request(view, request)
        assert "nbt-rows" in kernel.live(view) and "Arguments" in kernel.live(view)
        kernel.request(cells[4], {"steps": {}, "text": TOKEN[3:9]})  # a search must not give it away either
        assert "No step matches" in kernel.live(cells[4])
        shown = [
            json.dumps([c.stdout, c.stderr, c.displays, c.error, kernel.widgets(c)], ensure_ascii=False) for c in cells
        ]
    pieces = [TOKEN[start : start + 8] for start in range(len(TOKEN) - 8)]
    assert [code for code, text in enumerate(shown) if any(piece in text for piece in pieces)] == []
    assert [code for code, text in enumerate(shown) if "$SERVICE" not in text] == []


def test_a_fleets_exception_is_masked_with_the_credentials_of_whoever_reads_it(make_app, monkeypatch):
    @make_app().task
    def fail():
        raise ValueError(Path("/x", TOKEN).name + TOKEN)

    run = ended(fail.delay())
    assert TOKEN in str(run.result)
    monkeypatch.setenv("SERVICE", TOKEN)
    assert TOKEN not in str(run.result) + run.traceback
