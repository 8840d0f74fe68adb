# Every target sets up what it needs in .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(wildcard csrc/*/* tests/native/*)
BUILT := $(VENV)/.built

.PHONY: demo test lint format python-tests native-tests emulators bench clean

demo: $(BUILT)
	$(BIN)/python -m benchmarks.demo

test: lint native-tests python-tests

lint: $(VENV)/.dev $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE)

python-tests: $(VENV)/.dev $(BUILT)
	$(BIN)/python -m pytest

native-tests: $(VENV)/.dev emulators
	$(BIN)/cmake -S . -B build/native -G Ninja -DREQUIRE_EMULATORS=$(if $(CI),ON,OFF)
	$(BIN)/cmake --build build/native
	$(BIN)/ctest --test-dir build/native --output-on-failure

# The NEON and pre-AVX tests need these. Only CI, as root, installs system packages.
emulators:
ifdef CI
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || \
		{ apt-get update -qq && apt-get install -y -qq qemu-user g++-aarch64-linux-gnu; }
endif

bench: $(VENV)/.dev $(BUILT)
	$(BIN)/python -m pytest benchmarks

clean:
	rm -rf build dist *.egg-info ckpt_fast/*.so $(BUILT)

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch' requirements-dev.txt)
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(BUILT): $(VENV)/.base pyproject.toml setup.py $(wildcard csrc/*/*)
	$(BIN)/pip install --quiet --editable .
	touch $@
