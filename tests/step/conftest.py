import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def cell(app, request, folder):
    """Runs source as a cell would, and returns its function `f` as a cached task."""

    def cell(source, **options):
        exec(source, names := {"__name__": "__main__"})
        return app.task(names["f"], name=request.node.name, **{"cache": True, **options})

    return cell
