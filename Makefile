# make demo, make test, make benchmark, make lint. Each sets up $(VENV) on first use.
# TORCH chooses the torch for a new environment: make test TORCH='torch==2.11.*'
# DEMO_ARGS goes to the demo: make demo DEMO_ARGS='--steps 200'

PYTHON ?= python3
TORCH ?= torch>=2.11
VENV ?= .venv
BUILD ?= build/$(notdir $(VENV:.%=%))
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export PATH := $(abspath $(VENV))/bin:$(PATH)
export LINATTN_BUILD_DIR := $(abspath $(BUILD))
export MAX_JOBS := $(JOBS)

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
METADATA := setup.py pyproject.toml python/linattn/__init__.py
SOURCES = $(shell find benchmarks csrc cuda examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# The library is built with CUDA only where a GPU can run it. The tests also check that nvcc accepts
# the kernels, for which one architecture is enough. LINATTN_CUDA overrides both.
CUDA_TO_RUN := $(or $(LINATTN_CUDA),IF_GPU)
CUDA_TO_TEST := $(or $(LINATTN_CUDA),AUTO)
CONFIGURE = $(VENV)/bin/cmake -S . -B $(BUILD) -GNinja --log-level=NOTICE -DLINATTN_PYTHON=ON \
  -DLINATTN_CUDA_DEFAULT_TARGETS=8.0 -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
  -DCMAKE_PREFIX_PATH="$$(cat $(VENV)/.torch-prefix)"

# $(call compile,LINATTN_CUDA,target). pip links the package into the environment once, when it has
# nothing left to compile; after that CMake alone keeps it current.
define compile
@$(VENV)/bin/cmake --build $(BUILD) --parallel $(JOBS) --target $(2)
@$(VENV)/bin/cmake --install $(BUILD) --prefix python/linattn >/dev/null
@test $(foreach x,$(METADATA),$(BUILD)/.installed -nt $(x) -a) $(BUILD)/.installed -nt $(VENV)/.ready || \
  { LINATTN_CUDA=$(1) $(PIP) --no-build-isolation --no-deps --editable . && touch $(BUILD)/.installed; }
endef

.PHONY: demo test test-arm benchmark check-install lint lint-sources tidy format
.PHONY: build configure-tests build-tests clean
.NOTPARALLEL: # the targets share a build folder, and Ninja fills the cores

demo: build
	$(VENV)/bin/python examples/train_lm.py $(DEMO_ARGS)

test: build-tests $(VENV)/.extra-test $(VENV)/older $(VENV)/fla
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q --numprocesses=$(JOBS) --maxprocesses=4 --dist=worksteal

benchmark: build $(VENV)/.extra-benchmark
	$(VENV)/bin/python benchmarks/run.py

test-arm: $(VENV)/.ready
	$(VENV)/bin/cmake -S . -B build/arm -GNinja --toolchain tests/cpp/aarch64.cmake -DLINATTN_OPERATORS=OFF -DLINATTN_TESTS=ON
	$(VENV)/bin/cmake --build build/arm --parallel $(JOBS)
	$(VENV)/bin/ctest --test-dir build/arm --output-on-failure

check-install:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/check_install.sh

lint: lint-sources tidy

# The fastest come first, before torch is installed.
lint-sources: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	@$(VENV)/bin/clang-format --dry-run --Werror $(SOURCES)
	@$(MAKE) --silent $(VENV)/.ready $(VENV)/.extra-benchmark
	$(VENV)/bin/mypy

# clang-tidy needs the compiler's flags, but nothing compiled.
tidy: configure-tests $(VENV)/.extra-lint
	$(VENV)/bin/python .ci/tidy.py $(BUILD)

format: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format --quiet
	$(VENV)/bin/clang-format -i $(SOURCES)

build: $(VENV)/.torch-prefix
	@$(CONFIGURE) -DLINATTN_CUDA=$(CUDA_TO_RUN) $(CMAKE_ARGS)
	$(call compile,$(CUDA_TO_RUN),_C)

configure-tests: $(VENV)/.torch-prefix
	@$(CONFIGURE) -DLINATTN_CUDA=$(CUDA_TO_TEST) -DLINATTN_TESTS=ON $(CMAKE_ARGS)

build-tests: configure-tests
	$(call compile,$(CUDA_TO_TEST),all)

clean:
	rm -rf build python/linattn/*.so python/linattn/include python/linattn/lib

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready: | $(VENV)/bin/python
	@echo "Installing $(TORCH) into $(VENV); this takes a few minutes."
	$(PIP) '$(TORCH)' numpy cmake ninja setuptools wheel
	@touch $@

$(VENV)/.torch-prefix: $(VENV)/.ready
	@$(VENV)/bin/python -c 'import torch; open("$@", "w").write(torch.utils.cmake_prefix_path)'

# For tests/python/transformers/test_transformers_setups.py: the last release with the older kind of layers.
$(VENV)/older: | $(VENV)/bin/python
	$(PIP) --no-deps --no-compile --target $@ 'transformers==5.24.*'

# For the tests of linattn.compat. It stays off the path, where transformers would import it.
$(VENV)/fla: | $(VENV)/bin/python
	$(PIP) --no-deps --no-compile --target $@ fla-core==0.6.2 flash-linear-attention==0.6.2

LIST_EXTRA = import sys, tomli; project = tomli.load(open("pyproject.toml", "rb"))["project"]; \
  print(*project["optional-dependencies"][sys.argv[1]], sep="\n")

# What pyproject.toml lists for one extra, without linattn itself.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/bin/python
	@echo "Installing the $* tools into $(VENV)."
	@$(PIP) tomli
	@$(VENV)/bin/python -c '$(LIST_EXTRA)' $* >$@.txt
	@$(PIP) --requirement $@.txt
	@touch $@
