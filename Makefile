PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# The tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick test-full lint bench bench-models bench-methods bench-generation bench-scale bench-wide gpu

demo: .venv/installed
	$(BIN)/fedley demo

# The linters use one core, so they run beside the tests.
test: .venv/installed-dev
	@$(MAKE) --no-print-directory -j2 lint test-quick

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-full: .venv/installed-dev
	$(BIN)/pytest -q -m 'slow and not ray' -n 2 --dist worksteal
	$(BIN)/pytest -q -m ray -n 2

docs: .venv/installed-dev
	$(BIN)/python tools/reference.py

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.models --builds
	$(BIN)/python -m benchmarks.methods --builds
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.recipes

bench-models bench-methods bench-generation bench-scale bench-wide: bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$*

# This installs nothing, since a machine with a GPU has its own build of PyTorch, and may have no network.
gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(ARGS)

# pip is made last, so a try that failed is taken up again, with whichever Python is named this time.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fedley needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	@rm -f $(BIN)/python*
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@sh tools/cpu-torch.sh
	@echo "Installing Fedley into .venv, with PyTorch, scikit-learn and its other libraries. This takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@sh tools/cpu-torch.sh
	@echo "Installing Fedley into .venv, with every extra and the test tools. This takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed
