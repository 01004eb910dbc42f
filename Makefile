# `make demo` and `make test` set up all that they need in .venv, without root.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export PYO3_PYTHON := $(VENV)/bin/python
# uv should trust the same certificates as pip.
export UV_SYSTEM_CERTS ?= 1
UV := .venv/installer/bin/uv
CARGO := python python/backend/bluefog_build.py cargo
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(wildcard python/backend/*.py) \
	$(wildcard */Cargo.toml) $(shell find topology/src core launcher python/src -name Cargo.toml -o \
		-name '*.rs' -o -name '*.ptx' -o -name '*.css' -o -name '*.py')
# A test file stays with one worker, so that its tests share their fixtures.
WORKERS ?= 2
PYTEST := pytest --numprocesses $(WORKERS) --dist loadfile
# What `make wheel` builds for: x86_64 or aarch64.
ARCH ?= $(shell uname -m)
GPU_BIN := $(CURDIR)/.venv-gpu/bin
GPU_PACKAGES := cloudpickle mpi4py psutil pytest pytest-timeout safetensors
GPU_PYTHON ?= 3.12
GPU_RANKS ?= 2
# test-gpu and bench-gpu write to this folder, and end this many seconds after make has started.
GPU_OUT ?= out
GPU_SECONDS ?= 540
GPU_END := $(shell expr $$(date +%s) + $(GPU_SECONDS))
GPU_TESTS ?= tests/gpu tests/operations tests/checkpoints tests/faults \
	tests/training/test_backward_and_step.py tests/training/test_not_finite.py
# See tests/gpu/gpus.py.
TEST_GPUS ?= apart real

.PHONY: demo test test-thorough test-integrations test-cluster test-seeds test-faults test-gpu lint docs bench bench-cluster bench-algorithms bench-learning bench-churn bench-launch bench-gpu build wheel gpu-kit ptx lock clean

demo: build
	bfrun -np 4 python examples/train_digits.py --plot out/digits.png

test: build .venv/cuda/synced
	$(CARGO) test --locked --workspace --exclude bluefog-python
	$(PYTEST) -m 'not thorough and not slow and not integration'

# The tests that take seconds each, and further sizes and links for those of `make test`.
test-thorough: build .venv/cuda/synced
	$(PYTEST) -m 'thorough and not slow and not integration'

# One process, so that one job's ranks import the frameworks for all the tests.
test-integrations: build
	pytest -m integration tests/integrations

# Needs root, and the packages that .ci/run installs.
test-cluster: build
	$(PYTEST) tests/cluster

SEEDS ?= 0..100000
test-seeds: build
	SEEDS=$(SEEDS) $(CARGO) test --locked --release -p bluefog-core --test chaos --test churn -- --nocapture

# Needs what test-cluster does.
ROUNDS ?= 100
test-faults: build
	PYTHONPATH=tests:tests/launcher python -m cluster.fault_rounds $(ROUNDS)
	PYTHONPATH=tests:tests/launcher python -m cluster.churn_rounds

lint: build
	cargo fmt --check
	python tests/rust_structure.py
	$(CARGO) clippy --locked --workspace --all-targets -- --deny warnings
	RUSTDOCFLAGS='--deny warnings' $(CARGO) doc --locked --workspace --no-deps
	ruff check
	ruff format --check
	lint-imports --no-cache
	mypy
	python -m mypy.stubtest --mypy-config-file pyproject.toml bluefog._native

# Run this after changing a public name or its docstring.
docs: build
	python docs/reference.py docs/reference.md

# decent-dp would move its model to a GPU.
bench bench-churn bench-cluster: export CUDA_VISIBLE_DEVICES :=

bench: build
	python benchmarks/run.py
	$(CARGO) run --locked --release -p bluefog-tensor --example in_place

# Needs what test-cluster does.
bench-cluster: build
	PYTHONPATH=tests python benchmarks/run_cluster.py
	python benchmarks/projection.py
	python benchmarks/plots.py out/speed.png

# It goes on from the runs that out/digits.jsonl holds.
bench-algorithms: build
	for ranks in 4 8 16; do \
		PYTHONPATH=examples timeout 7200 bfrun -np $$ranks python benchmarks/digits.py out/digits.jsonl \
			$$(test $$ranks = 8 && echo --all-settings) || exit; \
	done
	python benchmarks/digits_report.py out/digits.jsonl

# It goes on from the runs that out/learning.jsonl holds. It fetches its texts with apt-get.
bench-learning: export PYTHONPATH := examples:benchmarks
bench-learning: build
	python benchmarks/learning/plan.py out/learning.jsonl
	python benchmarks/learning/report.py out/learning.jsonl out/learning.png

# torchft has a folder of its own, since it needs another protobuf than TensorFlow does.
bench-churn: build
	-$(UV) pip install --quiet --python .venv/bin/python --target .venv/torchft --no-deps torchft==0.2.0
	-$(UV) pip install --quiet --python .venv/bin/python --target .venv/torchft \
		opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0
	PYTHONPATH=$(VENV)/torchft python benchmarks/churn.py --plot out/churn.png

# Needs what test-cluster does.
bench-launch: build
	PYTHONPATH=tests python benchmarks/launch.py

# These two need no compiler and no network: only `make gpu-kit`'s dist/, and a $(PYTHON) with torch.
test-gpu bench-gpu: SHELL := bash
test-gpu bench-gpu: .SHELLFLAGS := -o pipefail -c

# Each mode but the last may take two thirds of the time that is left. Of that, the last 30 s are for
# its last test to end or be interrupted. The plugins that lie beside torch are not loaded.
test-gpu: .venv-gpu/installed
	@mkdir -p $(GPU_OUT); status=0; set -- $(TEST_GPUS); for gpus; do \
		seconds=$$(( ($(GPU_END) - $$(date +%s)) * ($$# > 1 ? 2 : 3) / 3 )); shift; \
		if (( seconds > 30 )); then \
			TEST_GPUS=$$gpus timeout --foreground --signal INT --kill-after 15 $$((seconds - 15)) \
				$(GPU_BIN)/python -u -m pytest $(GPU_TESTS) -m 'cuda and not stand_ins and not slow' -v \
				--disable-plugin-autoload -p pytest_timeout --timeout 90 --session-timeout $$((seconds - 30)) \
				-p short_of_time --left-out=$(GPU_OUT)/left-out-$$gpus.txt; \
		else echo "NOT RUN: no time is left for TEST_GPUS=$$gpus"; false; \
		fi 2>&1 | tee $(GPU_OUT)/test-gpu-$$gpus.log || status=1; \
	done; \
	for gpus in $(TEST_GPUS); do tail -vn 2 $(GPU_OUT)/test-gpu-$$gpus.log; done; exit $$status

bench-gpu: .venv-gpu/installed
	@mkdir -p $(GPU_OUT)
	BENCH_TABLES=$(GPU_OUT)/bench-gpu.jsonl $(GPU_BIN)/python benchmarks/gpu.py --ranks $(GPU_RANKS) \
		--seconds $$(($(GPU_END) - $$(date +%s))) $(BENCH_FLAGS) 2>&1 | tee $(GPU_OUT)/bench-gpu.log

build: .venv/built

# The backend also has auditwheel and twine check it.
wheel: .venv/synced
	rm -f dist/bluefog_rs-*_$(ARCH).whl
	$(UV) build --python .venv/bin/python --wheel --no-build-isolation --config-setting manylinux=$(ARCH)

# The wheel, and all but torch that the GPU's tests and benchmark need under Python $(GPU_PYTHON).
gpu-kit: wheel
	$(UV) pip install --quiet --python .venv/bin/python pip
	python -m pip download --quiet --dest dist --only-binary :all: --python-version $(GPU_PYTHON) \
		"$$(echo dist/bluefog_rs-*_$(ARCH).whl)[mpi]" pip $(GPU_PACKAGES)

# Run this on x86-64 after changing a kernel.
ptx: .venv/cuda/synced
	for source in core/cuda/kernels/*.cu; do \
		python core/cuda/kernels/compile_ptx.py .venv/cuda/old/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
			$$source $${source%.cu}.ptx || exit; \
	done

# Without the tensorflow extra, which would overwrite the files of the dev group's tensorflow-cpu.
lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.10 --no-annotate \
		--custom-compile-command 'make lock' --extra torch --extra mpi --extra plot --extra notebook \
		--group dev pyproject.toml -o requirements.lock

clean:
	rm -rf .venv .venv-gpu target dist out python/wheel-data python/bluefog/*.so

# Some distributions ship Python without ensurepip, others without pip: either will do.
$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "error: $(PYTHON) is not Python 3.10 or later; try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv --without-pip .venv
	{ .venv/bin/python -m ensurepip >/dev/null 2>&1 && pip=.venv/bin/python || pip=$(PYTHON); } && \
		$$pip -m pip install --quiet --target .venv/installer 'uv>=0.13,<0.14'

.venv/synced: requirements.lock | $(UV)
	$(UV) pip install --python .venv/bin/python --compile-bytecode --requirements requirements.lock
	@touch $@

# The first compilers of CUDA 12, whose wheels are for x86-64 only, and an assembler that knows
# later GPUs. Each has a folder, or they would overwrite each other and a CUDA 12 torch's NVRTC.
.venv/cuda/synced: Makefile | $(UV)
	$(UV) pip install --python .venv/bin/python --no-deps --target .venv/cuda/old \
		'nvidia-cuda-nvrtc-cu12==12.0.76; platform_machine == "x86_64"' \
		'nvidia-cuda-nvcc-cu12==12.0.76; platform_machine == "x86_64"'
	$(UV) pip install --python .venv/bin/python --no-deps --target .venv/cuda/new \
		'nvidia-cuda-nvcc-cu12==12.8.61; platform_machine == "x86_64" or platform_machine == "aarch64"'
	@mkdir -p $(@D) && touch $@

.venv/built: .venv/synced $(SOURCES)
	$(UV) pip install --python .venv/bin/python --no-deps --no-build-isolation \
		--reinstall-package bluefog-rs --editable .
	@touch $@

.venv-gpu/installed: $(wildcard dist/bluefog_rs-*.whl)
	@test -n "$^" || { echo "error: dist/ has no wheel; run make gpu-kit first"; exit 1; }
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	$(GPU_BIN)/python $(lastword $(wildcard dist/pip-*.whl))/pip install --quiet --no-index \
		--find-links dist 'bluefog-rs[mpi]' $(GPU_PACKAGES)
	$(PYTHON) -c 'import torch; print(torch.__path__[0] + "/..")' \
		> "$$(echo .venv-gpu/lib/python*/site-packages)/torch.pth"
	@touch $@
