import collections

import numpy as np
import pandas as pd
import pytest

from nbtasks import group
from nbtasks.exceptions import CanvasError
from tests.support import in_cell, run_script
from tests.support.sweep_tasks import evaluate, train
from tests.support.tasks import add, gated, identity, xsum


def finished(canvas):
    run = canvas.delay()
    run.get(60, propagate=False)
    return run


def rows(frame, *columns):
    return frame[list(columns)].astype(object).where(frame.notna(), None).values.tolist()


def test_a_table_has_a_row_for_each_member_in_any_state(app, gate):
    late = train.s(3, 4).set(countdown=3600)
    run = group(train.s(2, 3), train.s(-1, 3) | evaluate.s(2), train.s(1, gate=gate.path), late, late, late).delay()
    gate.arrived()
    run[0].get(60)
    run[1].get(60, propagate=False)
    run[4].prune()
    run[5].revoke()
    assert rows(run.table(), "task", "lr", "depth", "score", "state", "error") == [
        ["train", 2, 3, 6, "done", None],
        ["train | evaluate", -1, 3, None, "failed", "ValueError: lr is negative"],
        ["train", 1, None, None, "running", None],
        ["train", 3, 4, None, "delayed", None],
        ["train", 3, 4, None, "pruned", None],
        ["train", 3, 4, None, "cancelled", None],
    ]
    run.revoke()


def test_a_chain_gives_the_parameters_of_all_its_links_also_from_a_chords_handle(either):
    run = finished(group(member | evaluate.s(10) for member in train.grid(lr=[1, 2], depth=[3])) | xsum.s())
    assert list(run.table()) == ["lr", "depth", "folds", "result", "state", "error", "seconds", "cached"]
    assert rows(run.table(), "lr", "depth", "folds", "result") == [[1, 3, 10, 30], [2, 3, 10, 60]]
    assert rows(run.metrics(), "member", "lr", "task", "epoch", "loss", "accuracy")[2:5] == [
        [0, 1, "train", 2, 1 / 3, None],
        [0, 1, "evaluate", None, None, 0.5],
        [1, 2, "train", 0, 2, None],
    ]
    assert rows(run.parent[1].table(), "lr", "result") == [[2, 60]]
    assert run.parent[1].metrics()["lr"].tolist() == [2] * 4


def test_a_member_that_is_a_group_has_the_parameters_that_its_members_share(app):
    run = finished(group(train.grid(lr=[lr], depth=[1, 2]) | app.task(len).s() for lr in (5, 6)))
    assert rows(run.table(), "lr", "result") == [[5, 2], [6, 2]] and "depth" not in run.table()
    assert rows(run.metrics().query("epoch == 0"), "member", "lr", "depth") == [
        [0, 5, 1],
        [0, 5, 2],
        [1, 6, 1],
        [1, 6, 2],
    ]


def test_names_that_collide_lose_no_value(app):
    @app.task
    def clash(state, lr, member):
        from nbtasks import record

        record(lr=lr / 2, attempt="x")
        return {"lr": lr / 4, "error": 0.5, "a.b": 1, "a": {"b": 2}}

    run = finished(clash.grid(state=["Ohio"], lr=[8], member=[7]))
    table = run.table().reset_index().drop(columns=["seconds", "cached"])
    assert dict(zip(table, *rows(table, *table), strict=True)) == {
        **{"run.member": 0, "state": "Ohio", "lr": 8, "member": 7, "result.lr": 2, "error": 0.5},
        **{"a.b": 1, "result.a.b": 2, "run.state": "done", "run.error": None},
    }
    assert rows(run.metrics(), "lr", "metric.lr", "attempt", "run.attempt") == [[8, 4, "x", 1]]
    chains = finished(group(add.s(1, 2) | add.s(3), add.s(1, 2) | add.s(2)))
    assert rows(chains.table(), "x", "add.y", "add#2.y") == [[1, 2, 3], [1, 2, 2]]


def test_parameters_keep_their_values_and_large_data_is_only_described(app):
    settings = {f"key{n}": "x" * 50 + str(n) for n in range(60)}
    pair = collections.namedtuple("pair", "low high")
    first = app.task(lambda depth, seed, config, data: pair(depth, 1), name="first")
    table = finished(first.grid(depth=[3, None], seed=[2**62 + 1, 0.5], config=[settings], data=[np.ones(999)])).table()
    assert [repr(it) for it in table["depth"]] == ["3", "3", "None", "None"]
    assert (table["seed"][0], table["config.key7"][0]) == (2**62 + 1, settings["key7"])
    assert repr(table["data"][0]) == "‹ndarray 999›"
    assert table["low"].tolist() == [3, 3, pd.NA, pd.NA]


def test_results_of_any_shape_stay_whole_in_their_cells(app):
    values = [np.ones((2, 2)), np.ones((2, 3)), [1, 2], pd.DataFrame({"a": [1]})]
    table = finished(identity.each(values)).table()
    assert [np.shape(value) for value in table["result"]] == [(2, 2), (2, 3), (2,), (1, 1)]


def test_a_later_process_that_lacks_the_task_has_the_same_tables(tmp_path):
    start = "from nbtasks import App, record\napp = App('later', worker_concurrency=1)\n"
    first = (
        "@app.task\ndef fit(lr, depth):\n    record(loss=lr)\n    return depth\nfit.each([1, 2], depth=3).delay().get()"
    )
    assert run_script(tmp_path, start + first).stderr == ""
    read = "run = app.runs()[0]\nprint(run.table()[['lr', 'depth', 'result']].values.tolist(), list(run.metrics()))"
    done = run_script(tmp_path, start + read)
    assert done.stdout == "[[1, 3, 3], [2, 3, 3]] ['member', 'lr', 'depth', 'loss', 'attempt']\n", done.stderr


# In graphs


def test_a_member_has_the_parameters_and_the_metrics_of_its_own_inputs(either):
    depth = identity.lazy(3)  # as a step before the group, it is no member's
    trials = group(evaluate.lazy(train.lazy(lr, depth), 10) for lr in (1, 2))
    run = finished(xsum.lazy(trials))
    assert list(run.table())[:4] == ["lr", "folds", "result", "state"]
    assert rows(run.table(), "lr", "result") == rows(run[trials].table(), "lr", "result") == [[1, 30], [2, 60]]
    assert rows(run.metrics(), "member", "lr", "task", "epoch")[2:5] == [
        [0, 1, "train", 2],
        [0, 1, "evaluate", None],
        [1, 2, "train", 0],
    ]
    assert rows(run[trials][1].metrics(), "lr", "epoch") == [[2, 0], [2, 1], [2, 2], [2, None]]


def test_nodes_on_an_axis_are_told_apart_and_what_they_record_is_given_once(app):
    models = [train.lazy(1), train.lazy(2), identity.lazy({"score": 5})]
    run = finished(evaluate.grid(model=models, folds=[1, 10]))
    assert rows(run.table(), "model", "lr", "folds", "result")[1::2] == [
        ["<train>", 1, 10, 10],
        ["<train>", 2, 10, 20],
        ["<identity>", None, 10, 50],
    ]
    assert rows(run.metrics().query("epoch == 0"), "member", "lr") == [[None, 1], [None, 2]]


def test_a_graph_without_a_group_has_the_metrics_of_all_its_nodes(app):
    run = finished(identity.lazy({"slow": train.lazy(1), "fast": train.lazy(2)}))
    assert rows(run.metrics().query("epoch == 0"), "lr", "loss") == [[1, 1], [2, 2]]


def test_a_members_state_is_that_of_its_input_and_an_each_has_no_rows_before_its_list(app, gate):
    items = gated.lazy([1, 2], gate.path)
    waiting, members = group(xsum.lazy(items), identity.lazy(1)), train.each(items)
    run = identity.lazy([waiting, members]).delay()
    gate.arrived()
    assert run[waiting].table()["state"][0] == "running" and len(run[members].table()) == 0
    with pytest.raises(CanvasError, match="takes the values of 2"):
        run.table()
    gate.open()
    run.get(60)
    assert rows(run[members].table(), "lr", "score") == [[1, 1], [2, 2]]


def test_an_inputs_parameters_keep_the_names_that_they_had_at_the_send(app, monkeypatch):
    source = "@task(name='renamed')\ndef renamed(%s): return 1"
    renamed = in_cell(app, source % "size", monkeypatch).renamed
    run = finished(group(add.lazy(renamed.lazy(size), size) for size in (1, 2)))
    in_cell(app, source % "other", monkeypatch)
    assert rows(run.table(), "size", "result") == [[1, 2], [2, 3]]
