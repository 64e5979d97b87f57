# make demo, make check, make test, make benchmark, make lint. Each sets up $(VENV) on first use.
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

# The library is built with CUDA only where a GPU can run it. test-extended also checks that nvcc
# accepts the kernels, for which one architecture is enough. LINATTN_CUDA overrides both.
CUDA := $(or $(LINATTN_CUDA),IF_GPU)
test-extended tidy: CUDA := $(or $(LINATTN_CUDA),AUTO)
CONFIGURE = $(VENV)/bin/cmake -S . -B $(BUILD) -GNinja --log-level=NOTICE -DLINATTN_PYTHON=ON \
  -DLINATTN_CUDA=$(CUDA) -DLINATTN_CUDA_DEFAULT_TARGETS=8.0 \
  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
  -DCMAKE_PREFIX_PATH="$$(cat $(VENV)/.torch-prefix)" $(CMAKE_ARGS)
CTEST = $(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
PYTEST = OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q \
  --numprocesses=$(JOBS) --maxprocesses=4 --dist=worksteal

# $(call compile,CMake's targets,its options). pip links the package into the environment once, when
# it has nothing left to compile; after that CMake alone keeps it current.
define compile
@$(CONFIGURE) $(2)
@$(VENV)/bin/cmake --build $(BUILD) --parallel $(JOBS) --target $(1)
@$(VENV)/bin/cmake --install $(BUILD) --prefix python/linattn >/dev/null
@test $(foreach x,$(METADATA),$(BUILD)/.installed -nt $(x) -a) $(BUILD)/.installed -nt $(VENV)/.ready || \
  { LINATTN_CUDA=$(CUDA) $(PIP) --no-build-isolation --no-deps --editable . && touch $(BUILD)/.installed; }
endef

.PHONY: demo check test test-extended test-arm benchmark check-install lint lint-sources tidy
.PHONY: format build clean
.NOTPARALLEL: # the targets share a build folder, and Ninja fills the cores

demo: build
	$(VENV)/bin/python examples/train_lm.py $(DEMO_ARGS)

# The quickest tests: those of the kernels and the API, on the library alone.
check: build $(VENV)/.extra-test
	$(PYTEST) -m 'not extended' tests/python/kernels tests/python/api

# All of pytest, the C++ tests and the plain emulator, except what is marked `extended`.
test: $(VENV)/.torch-prefix $(VENV)/.extra-test $(VENV)/fla
	$(call compile,all,-DLINATTN_TESTS=ON)
	$(CTEST) --label-exclude extended
	$(PYTEST) -m 'not extended'

# What test leaves out: nvcc, the sanitizers, races between blocks, and the slowest of pytest.
# test_build.py runs again, because the library may now have the CUDA kernels.
test-extended: $(VENV)/.torch-prefix $(VENV)/.extra-test $(VENV)/fla
	$(call compile,all extended,-DLINATTN_TESTS=ON)
	$(CTEST) --label-regex extended
	$(PYTEST) -k 'extended or test_build.py'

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
tidy: $(VENV)/.torch-prefix $(VENV)/.extra-lint
	@$(CONFIGURE) -DLINATTN_TESTS=ON
	$(VENV)/bin/python .ci/tidy.py $(BUILD)

format: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format --quiet
	$(VENV)/bin/clang-format -i $(SOURCES)

build: $(VENV)/.torch-prefix
	$(call compile,_C)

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
