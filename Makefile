PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-real test-long test-oldest test-slurm lint

demo: .venv/.installed
	$(BIN)/lightning fit --config configs/demo.yaml

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not real"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not real"

test-real: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m real

# Both of those in one pool, so that neither core waits for the other.
test-long: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow or real"

# The quick and the slow tests, with every requirement at its lower bound, in an environment of their own.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	sed -nE 's/^    "([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' pyproject.toml > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install $(PIP_FLAGS) -c .venv-oldest/bounds.txt -e '.[dev]'
	.venv-oldest/bin/pytest -n 2 --dist worksteal -m "not real"

# Submits small jobs to the cluster that sbatch reaches. They run in .slurm-tests/, which its nodes must see.
test-slurm: .venv/.installed-dev
	$(BIN)/pytest --slurm --basetemp .slurm-tests -m slurm

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11, 4) or sys.exit("Python 3.11.4 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) -e '.[dev]'
	touch $@ .venv/.installed
