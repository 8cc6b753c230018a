PYTHON ?= python3
BIN := .venv/bin
# Workers in the tests compute on one thread each, so tests run side by side.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-slow lint docs bench gpu-check

run: .venv/.run
	$(BIN)/trainmark run $(ARGS)

test: .venv/.test
	$(PYTEST) -m "not slow"

test-slow: .venv/.test
	$(PYTEST) -m slow

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.run
	$(BIN)/python -m trainmark.report.reference > docs/options.md
	$(BIN)/python -m trainmark.tf_cnn.reference > docs/tf_cnn_flags.md
	$(BIN)/python -m trainmark.workflows.suites.schema > docs/suite.schema.json

bench: .venv/.test
	$(BIN)/python benchmarks/regenerate.py $(ARGS)

gpu-check: .venv/.test
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
