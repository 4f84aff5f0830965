# make serve ARGS="MODEL --port 8001"      make test ARGS="tests/protocol -x"      make check: lint and the quick tests
PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin

# What `make check` runs: one golden forward pass for each family, and the tests that start no server or rank.
QUICK_TESTS := tests/protocol tests/processors/text tests/processors/families tests/llm_service/engine/scheduling \
	tests/llm_service/models/test_goldens.py tests/epd/test_flags.py \
	--ignore=tests/protocol/transport --ignore=tests/llm_service/engine/scheduling/test_handover.py

.PHONY: serve test lint check
.DELETE_ON_ERROR:

serve: .venv/.installed
	@exec $(BIN)/epd serve $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder $(ARGS)

check: lint
	$(MAKE) test ARGS="$(QUICK_TESTS)"

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("epd needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check -c constraints.txt -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@ .venv/.installed
