PYTHON ?= python3
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS ?= 5.25.0
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
OLDEST := $(VENV)/transformers-$(OLDEST_TRANSFORMERS)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

# A strict editable install links file by file, so it is repeated whenever a source folder gains or loses one.
SOURCE_FOLDERS := $(shell find models processors generation conversions toolkit -type d -not -name __pycache__)

.PHONY: demo test test-oldest lint install

demo: install
	$(BIN)/leanvlm ask toolkit/sample.png "What color is the roof of the house?"

test: lint
	$(PYTEST)
	$(MAKE) test-oldest TESTS='tests/models/test_against_truth.py tests/models/test_families.py tests/processors'

# The quick tests on the oldest supported transformers, which goes before the installed one.
test-oldest: install $(OLDEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) --ignore tests/integration $(TESTS)

$(OLDEST): | $(VENV)/.torch
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ transformers==$(OLDEST_TRANSFORMERS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p leanvlm
	$(BIN)/mypy examples benchmarks

install: $(VENV)/.installed

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml $(SOURCE_FOLDERS)
	$(BIN)/pip install --quiet --editable ".[dev]" --config-settings editable_mode=strict
	touch $@
