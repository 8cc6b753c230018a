PYTHON ?= python3
BIN := .venv/bin
# Workers in the tests compute on one thread each, so tests run side by side.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
# Tests that need no framework and start few processes. tests/no_frameworks.py keeps that true.
FAST_TESTS := $(addprefix tests/, \
	replay released unit data logs exchange \
	gates/test_gates.py gates/test_history.py gates/test_identity.py gates/test_aws_example.py \
	monitors/test_series.py monitors/test_gpu_monitor.py diagnosis/test_judgement.py \
	suites/test_files.py tune/test_search.py report/test_terminal.py faults/test_notations.py \
	clocks/test_gpu_clocks.py hardware/test_hardware_specs.py)

.PHONY: run test test-fast test-slow lint docs bench gpu-check bytecode

run: .venv/.run
	$(BIN)/trainmark run $(ARGS)

test-fast: bytecode
	PYTHONPATH=tests $(BIN)/pytest -q -p no_frameworks -m "not slow and not framework" $(FAST_TESTS)

test: bytecode
	$(PYTEST) -m "not slow"

test-slow: bytecode
	$(PYTEST) -m slow

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.run
	$(BIN)/python -m trainmark.report.reference > docs/reference/options.md
	$(BIN)/python -m trainmark.tf_cnn.reference > docs/reference/tf_cnn_flags.md
	$(BIN)/python -m trainmark.suites.schema > docs/suite.schema.json

bench: bytecode
	$(BIN)/python perf/regenerate.py $(ARGS)

gpu-check: bytecode
	$(BIN)/python perf/gpu_check.py $(ARGS)

# As an installed package has it. Under PYTHONDONTWRITEBYTECODE, every process would compile anew.
bytecode: .venv/.test
	$(BIN)/python -m compileall -q src

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
