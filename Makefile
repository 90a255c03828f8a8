PYTHON ?= python3
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS ?= 5.25.0
OLDEST_TORCH ?= 2.6
CONDA ?= micromamba
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
OLDEST := $(VENV)/transformers-$(OLDEST_TRANSFORMERS)
# pip compiles no module, since few are ever imported. Python keeps those that it compiles, for the tests' subprocesses.
unexport PYTHONDONTWRITEBYTECODE
# glibc keeps freed memory, or each large tensor would wait for fresh pages.
MALLOC := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824
PYTEST := $(MALLOC) OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

# A strict editable install links file by file, so it is repeated whenever a source folder gains or loses one.
SOURCE_FOLDERS := $(shell find models processors generation conversions toolkit utils -type d -not -name __pycache__)

.PHONY: demo test test-all test-oldest test-oldest-torch test-vllm test-ray gpu-report lint install

# It has an environment of its own, without the tools for development.
DEMO := $(VENV)/demo
demo: $(DEMO)/.installed
	$(DEMO)/bin/leanvlm ask toolkit/sample.png "What color is the roof of the house?"

$(DEMO)/.installed: pyproject.toml $(wildcard leanvlm_*.py) $(wildcard $(addsuffix /*.py,$(SOURCE_FOLDERS)))
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet "$(TORCH)"
	$(DEMO)/bin/pip install --quiet ".[cpu]"
	touch $@

# We override private methods of the cache and of `generate`, so their tests also run on the oldest transformers.
OLDEST_TESTS := $(addprefix tests/models/test_,against_truth.py families.py promise_cache.py promise_prompt.py) \
	$(wildcard tests/processors/test_*contract.py)

# The linters use one core, so they run beside the shorter set of tests.
test: install
	$(MAKE) --jobs 2 lint test-oldest TESTS='--grid values $(OLDEST_TESTS)'
	$(PYTEST) --grid values

test-all: lint
	$(PYTEST) --grid full
	$(MAKE) test-oldest

# The quick tests on the oldest supported transformers, which goes before the installed one.
test-oldest: install $(OLDEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) --ignore tests/integration $(TESTS)

$(OLDEST): | $(VENV)/.torch
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ transformers==$(OLDEST_TRANSFORMERS)

# A quick set on the oldest supported torch, in an environment of its own: conda-forge has a small CPU build of it.
TORCH_ENV := $(VENV)/torch-$(OLDEST_TORCH)
TORCH_TESTS ?= tests/models tests/processors tests/generation tests/conversions tests/toolkit tests/utils \
	tests/integration/test_smolvlm.py::test_the_model_cards_example_answers_without_leanvlm
test-oldest-torch: $(TORCH_ENV)/.installed
	$(TORCH_ENV)/bin/pip install --quiet --no-deps --force-reinstall .
	OMP_NUM_THREADS=1 $(TORCH_ENV)/bin/pytest --numprocesses $(WORKERS) --dist worksteal --grid values $(TORCH_TESTS)

$(TORCH_ENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(CONDA) create --quiet --yes --prefix $(abspath $(TORCH_ENV)) --channel conda-forge python=3.11 pip pytorch-cpu=$(OLDEST_TORCH)
	$(TORCH_ENV)/bin/pip install --quiet ".[audio,heic,pdf,plot,sentencepiece]" pytest pytest-xdist hypothesis peft
	touch $@

# Each has an environment of its own. By default both libraries contact other hosts, so set RUN to a command that
# gives the tests loopback alone, if you have one.
VLLM ?= vllm
VLLM_ENV ?= $(VENV)/vllm
RAY_ENV ?= $(VENV)/ray
test-vllm: $(VLLM_ENV)/.installed
	$(VLLM_ENV)/bin/pip install --quiet --no-deps --force-reinstall .
	$(VLLM_ENV)/bin/hf download --quiet HuggingFaceTB/SmolVLM-256M-Instruct --exclude "onnx/*"
	VLLM_NO_USAGE_STATS=1 $(RUN) $(VLLM_ENV)/bin/pytest --grid full tests/in_vllm $(TESTS)

$(VLLM_ENV)/.installed:
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/pip install --quiet $(VLLM) . pytest hypothesis
	touch $@

test-ray: $(RAY_ENV)/.installed
	$(RAY_ENV)/bin/pip install --quiet --no-deps --force-reinstall .
	RAY_USAGE_STATS_ENABLED=0 OMP_NUM_THREADS=1 $(RUN) $(RAY_ENV)/bin/pytest --grid full tests/on_ray $(TESTS)

$(RAY_ENV)/.installed:
	$(PYTHON) -m venv $(RAY_ENV)
	$(RAY_ENV)/bin/pip install --quiet "$(TORCH)"
	$(RAY_ENV)/bin/pip install --quiet ".[ray]" pytest hypothesis
	touch $@

# It downloads nothing. Without .venv, it takes the packages that PYTHON has, and builds only this one.
REPORT_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
SITE ?= build/gpu-report
gpu-report:
	$(REPORT_PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target $(SITE) .
	HF_HUB_OFFLINE=1 USE_HUB_KERNELS=0 PYTHONPATH=$(abspath $(SITE))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(REPORT_PYTHON) benchmarks/gpu_report.py $(REPORT) $(REPORT_FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p leanvlm -m leanvlm_command -m leanvlm_vllm
	$(BIN)/mypy examples benchmarks

install: $(VENV)/.installed

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml $(SOURCE_FOLDERS)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]" --config-settings editable_mode=strict
	touch $@
