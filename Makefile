PYTHON ?= python3
BIN := .venv/bin
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
EXTRA ?= $(if $(CUDA),$(if $(filter 12,$(CUDA)),gpu,gpu-cuda13),server)
# The GPU extras bring their own TensorRT-RTX. Without a GPU it still builds engines, which the tests check.
BUILDER := $(if $(filter server,$(EXTRA)),tensorrt-rtx-cu13==1.6.1.120)
# pyproject.toml says why the GPU extras cannot name it.
TRITON := $(BIN)/pip install --quiet --no-deps nvidia-pytriton==0.7.0
BENCHMARKS := codec.speed exact.coding tiff.large tiff.datasets video.frames loading.speed loading.shard_workers \
  serving.footprint scaling

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench perf fuzz sanitize

demo: .venv/$(EXTRA).installed
	$(BIN)/python examples/demo.py

test: .venv/$(EXTRA)-dev.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/$(EXTRA)-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: .venv/$(EXTRA)-dev.installed
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

perf: .venv/$(EXTRA)-dev.installed
	$(BIN)/python -m benchmarks.serving.perf --install

fuzz: .venv/$(EXTRA)-dev.installed
	$(BIN)/python -m tests.codec.fuzz_files build/fuzz-files -max_total_time=300
	$(BIN)/python -m tests.codec.exact.fuzz_files build/fuzz-exact -max_total_time=300
	$(BIN)/python -m tests.loading.fuzz_shards build/fuzz-shards -max_total_time=300

# cuda-bindings asks the driver for functions that it may lack, which would count as errors. Failed calls raise in Python.
sanitize: .venv/$(EXTRA)-dev.installed
	compute-sanitizer --error-exitcode 1 --report-api-errors no $(BIN)/python -m tests.codec.hostile_on_gpu
	compute-sanitizer --error-exitcode 1 $(BIN)/python -m tests.codec.exact.hostile_on_gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/$(EXTRA).installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRA)]' scikit-image
	$(TRITON)
	touch $@

.venv/$(EXTRA)-dev.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRA),dev]' $(BUILDER)
	$(TRITON)
	touch $@ .venv/$(EXTRA).installed
