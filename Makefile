# Each target sets up what it needs in a local virtual environment. PYTHON=python3.13 VENV=.venv313 picks another.
PYTHON ?= python3
VENV ?= .venv
unexport PYTHONDONTWRITEBYTECODE  # every worker process would compile the package anew
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-conda lint bench soak tutorials

demo: $(VENV)/.has-tutorials
	jupyter lab --ServerApp.root_dir=. notebooks/01-quickstart.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(JUPYTER_ARGS)

test: lint $(VENV)/.has-libraries
	scripts/install-servers.sh
	pytest -n 2 --dist loadfile -ra --nbval --nbval-current-env tests notebooks
	scripts/test-on-conda.sh short 3.11 3.14

# The README's example and every tutorial, from a wheel, on conda-forge's Pythons.
test-conda: $(VENV)/.has-test
	scripts/install-servers.sh
	scripts/test-on-conda.sh tutorials 3.11 3.14

lint: $(VENV)/.has-test
	ruff check
	ruff format --check
	mypy
	lint-imports
	npx --yes @biomejs/biome@2.6.12 check --error-on-warnings

bench: $(VENV)/.has-test $(VENV)/.has-bench
	scripts/install-servers.sh
	python -m benchmarks

soak: $(VENV)/.has-test
	scripts/install-servers.sh
	python -m tests.faults.soak $(SOAK_ARGS)

# Runs the tutorials and saves their outputs.
tutorials: $(VENV)/.has-test
	python scripts/save_tutorials.py

$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
