# Every target sets up what it needs in .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
USER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

NATIVE := $(wildcard csrc/*/* tests/native/*)
BUILT := $(VENV)/.built

.PHONY: demo test lint format python-tests native-tests emulators peers bench gpu-check clean

demo: $(BUILT)
	$(BIN)/python -m benchmarks.demo

# Installing and type checking each use one core, so they run beside the rest.
test:
	$(MAKE) --jobs=2 lint native-tests peers
	$(MAKE) python-tests

lint: $(VENV)/.dev $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE)

python-tests: $(VENV)/.dev $(BUILT) peers
	$(BIN)/python -m pytest --numprocesses 2

native-tests: $(VENV)/.dev emulators
	$(BIN)/cmake -S . -B build/native -G Ninja -DREQUIRE_EMULATORS=$(if $(CI),ON,OFF)
	$(BIN)/cmake --build build/native
	$(BIN)/ctest --test-dir build/native --output-on-failure --parallel 2

# The NEON and pre-AVX tests need these. Only CI, as root, installs system packages.
emulators:
ifdef CI
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || \
		{ apt-get update -qq && apt-get install -y -qq qemu-user g++-aarch64-linux-gnu; }
endif

bench: $(VENV)/.dev $(BUILT) peers
	$(BIN)/python -m compileall -q ckpt_fast  # as pip does for an installed copy
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest benchmarks --benchmark-quiet --write-docs

# In the active Python, with no network. docs/gpu.md lists what they need. Every part runs even if
# another fails, and each can be run alone.
GPU_PARTS := gpu-tests gpu-nvrtc gpu-bench-kernels gpu-bench-streams gpu-memcheck gpu-racecheck
GPU_TESTS := $(PYTHON) -m pytest -q -k cuda $(addprefix tests/test_,$(addsuffix .py,chains contract products \
	conversions curve dropin_files gpu_builds gpu_routes gpu_statistics memory_sinks merge slider \
	special_tensors))
GPU_BENCH := $(PYTHON) -m pytest -q benchmarks/test_gpu.py --benchmark-quiet
.PHONY: gpu-build $(GPU_PARTS)
gpu-check gpu-build $(GPU_PARTS): export PATH := $(USER_PATH)

gpu-check:
	$(MAKE) --keep-going --jobs=1 $(GPU_PARTS)

gpu-build:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU is visible'"

gpu-tests: gpu-build
	$(PYTHON) -m ckpt_fast doctor
	$(GPU_TESTS)

gpu-nvrtc: gpu-build
	CKPT_FAST_CUDA_BUILD=nvrtc $(GPU_TESTS) --deselect tests/test_gpu_builds.py

gpu-bench-kernels: gpu-build
	$(GPU_BENCH) -k "slider or ties"

gpu-bench-streams: gpu-build
	$(GPU_BENCH) -k "not (slider or ties)"

gpu-memcheck gpu-racecheck: gpu-%: gpu-build
	PATH="$$PATH:$${CUDA_HOME:-/usr/local/cuda}/bin" PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $* --error-exitcode 1 --kernel-name kns=ckpt_ \
		$(PYTHON) -m pytest -q tests/test_gpu_statistics.py tests/test_slider.py tests/test_products.py \
		-k "cuda and (bf16 or own_tensors or gaps or two_products)"

clean:
	rm -rf build dist *.egg-info ckpt_fast/*.so $(BUILT)

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch' requirements-dev.txt)
	touch $@

$(VENV)/.dev: $(VENV)/.base requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

peers: $(VENV)/peers/.installed
$(VENV)/peers/.installed: benchmarks/peers/requirements.txt | $(VENV)/.base
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

# One pip at a time in an environment.
$(BUILT): | $(if $(filter lint,$(MAKECMDGOALS)),$(VENV)/.dev)
$(BUILT): $(VENV)/.base pyproject.toml setup.py $(wildcard csrc/*/*)
	$(BIN)/pip install --quiet --editable .
	touch $@
