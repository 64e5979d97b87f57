# make demo, make test, make benchmark, make lint. Each sets up $(VENV) on first use.
# TORCH chooses the torch for a new environment: make test TORCH='torch==2.11.*'

PYTHON ?= python3
TORCH ?= torch>=2.11
VENV ?= .venv
BUILD ?= build/$(notdir $(VENV:.%=%))
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export PATH := $(abspath $(VENV))/bin:$(PATH)
export LINATTN_BUILD_DIR := $(abspath $(BUILD))
export MAX_JOBS := $(JOBS)

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
SOURCES = $(shell find benchmarks csrc cuda examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-arm benchmark check-install lint format build build-tests clean

demo: build
	$(VENV)/bin/python examples/train_lm.py

test: build-tests $(VENV)/.extra-test
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q --numprocesses=$(JOBS) --maxprocesses=4

benchmark: build $(VENV)/.extra-benchmark
	$(VENV)/bin/python benchmarks/cpu.py

test-arm: $(VENV)/.ready
	$(VENV)/bin/cmake -S . -B build/arm -GNinja --toolchain tests/cpp/aarch64.cmake -DLINATTN_OPERATORS=OFF -DLINATTN_TESTS=ON
	$(VENV)/bin/cmake --build build/arm --parallel $(JOBS)
	$(VENV)/bin/ctest --test-dir build/arm --output-on-failure

check-install:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/check_install.sh

lint: build-tests $(VENV)/.extra-lint $(VENV)/.extra-benchmark
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/python .ci/tidy.py $(BUILD)

format: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format --quiet
	$(VENV)/bin/clang-format -i $(SOURCES)

# pip links the package into the environment once; after that CMake alone keeps it current.
build: $(BUILD)/.installed
	$(VENV)/bin/cmake --build $(BUILD) --parallel $(JOBS) --target _C
	$(VENV)/bin/cmake --install $(BUILD) --prefix python/linattn >/dev/null

build-tests: build
	$(VENV)/bin/cmake -S . -B $(BUILD) -DLINATTN_TESTS=ON >/dev/null
	$(VENV)/bin/cmake --build $(BUILD) --parallel $(JOBS)

clean:
	rm -rf build python/linattn/*.so python/linattn/include python/linattn/lib

$(VENV)/.ready:
	@echo "Installing $(TORCH) into $(VENV); this takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)' numpy cmake ninja setuptools wheel
	@touch $@

$(BUILD)/.installed: $(VENV)/.ready setup.py
	@echo "Compiling linattn; this takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	@touch $@

$(VENV)/.extra-%: pyproject.toml | $(BUILD)/.installed
	$(PIP) --no-build-isolation --editable '.[$*]'
	@touch $@
