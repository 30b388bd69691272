PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n auto --dist worksteal
KERNEL_TESTS := $(addprefix tests/,_numba analysis features hmm labels maps prediction radiometry training)

.PHONY: demo docs lint test test-checked test-clouds test-fast test-oldest test-pretrained

demo: .venv/installed
	$(BIN)/mrhmm-geo demo

test: .venv/installed-test
	$(BIN)/pytest $(PARALLEL)

test-fast: .venv/installed-test
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test-checked: .venv/installed-test
	MRHMM_GEO_CHECKED=1 $(BIN)/pytest $(PARALLEL) $(KERNEL_TESTS)

test-clouds: .venv/installed-test-clouds
	npm install --silent --prefix .venv/azurite azurite@3
	PATH="$(CURDIR)/.venv/azurite/node_modules/.bin:$$PATH" $(BIN)/pytest tests/storage/test_gcs_and_azure.py

test-pretrained: .venv/installed-test-pretrained
	$(BIN)/pytest tests/training/test_pretrained.py

test-oldest: .venv/installed-oldest
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --python .venv/oldest --resolution lowest-direct --editable ".[test]"
	.venv/oldest/bin/pytest $(PARALLEL)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/mkdocs build --strict

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
