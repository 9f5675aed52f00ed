name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    container: python:${{ matrix.python }}-bookworm
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests of stored formats run the released code
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make test

  # The embedded store and local workers. Tests that need a server are skipped.
  other-systems:
    runs-on: ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    env:
      CI: ""
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install --constraint constraints.txt ".[test]"
      - run: pytest -ra tests/canvas tests/tasks tests/step tests/codec/test_values.py tests/worker/test_output.py tests/test_docs.py
      - run: pytest --nbval --nbval-current-env notebooks/01-quickstart.ipynb notebooks/02-canvas.ipynb
