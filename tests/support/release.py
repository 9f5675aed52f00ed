"""The released code, from the repository's history, for tests of what it stored."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support import ROOT

RELEASE = "1c157d5"  # wrote format 1


def unpack_release(folder):
    """Returns the folder to put on PYTHONPATH."""
    if not hasattr(os, "memfd_create") or sys.version_info >= (3, 14):
        pytest.skip("the release does not run on this Python")
    archive = subprocess.run(["git", "archive", RELEASE, "nbtasks"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"git does not have commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return str(folder)
