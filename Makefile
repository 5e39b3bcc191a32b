PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# The tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-full lint bench bench-methods bench-scale

demo: .venv/installed
	$(BIN)/fedley demo

test: lint
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-full: .venv/installed-dev
	$(BIN)/pytest -q -m 'slow and not ray' -n 2 --dist worksteal
	$(BIN)/pytest -q -m ray

docs: .venv/installed-dev
	$(BIN)/python tools/reference.py

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.recipes

bench-methods bench-scale: bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$*

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed
