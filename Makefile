# Each target makes the environment that it needs. PYTHON must be 3.10 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --durations=10
NEWEST := .venv-newest/bin
# What depends on torch's private parts: the probe's hooks, the recorders, doctor's trials and the main scenarios.
ON_NEWEST := tests/gpu/test_recorders.py tests/probe/test_failures.py tests/scenarios/test_cases.py \
	tests/scenarios/test_torch.py tests/doctor/test_trials.py
ON_STANDIN := $(shell grep -rl --include='test_*.py' needs_cuda_torch tests)
NATIVE := $(wildcard tests/support/standin_gpu/native/*pp)

# The tests start hangdog hundreds of times, and it would be compiled for each.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-gpu quick test test-all test-gpu test-newest test-standin newest 2.14 lint

demo: .venv-demo/installed
	.venv-demo/bin/hangdog demo

# Two ranks hang under NCCL on stand-in GPUs, and are saved and restarted. It needs g++, and no GPU.
demo-gpu: newest
	$(NEWEST)/python -m tests.support.standin_gpu hangdog run --resume --on-hang restart -- \
		torchrun --nproc-per-node 2 tests/support/standin_gpu/jobs/demo.py

# Every test that starts no process and needs no torch.
quick: .venv-quick/installed
	.venv-quick/bin/pytest -q -p tests.support.quick -n 2 --dist worksteal -m "not slow and not gpu"

# Three at a time: most tests spend their time waiting for a job.
test: .venv/installed
	$(PYTEST) -n 3 --dist worksteal -m "not slow and not gpu"

test-all: .venv/installed
	$(PYTEST) -n 2 --dist worksteal -m "not gpu"

test-gpu: .venv/installed
	$(PYTEST) -m gpu

test-newest: newest
	$(NEWEST)/pytest --durations=10 -n 2 --dist worksteal -m "needs_cuda_torch and not slow" $(ON_STANDIN)
	$(NEWEST)/pytest --durations=10 -n 2 --dist worksteal -m "not slow and not gpu" $(ON_NEWEST)

# Everything on the stand-in GPUs, under both NCCL backends of torch. It takes hours.
test-standin: standin-on-newest standin-on-2.14

# FLAGS=--record renews the recordings, which are those of the newest torch.
standin-on-newest: CASE_FLAGS = $(FLAGS)
standin-on-%: %
	DS_BUILD_OPS=0 $(NEWEST)/uv pip install --quiet --python .venv-$*/bin/python --group standin
	.venv-$*/bin/pytest --durations=10 -n 2 --dist worksteal -m needs_cuda_torch $(ON_STANDIN)
	.venv-$*/bin/python -m benchmarks.recovery --gpu
	.venv-$*/bin/python -m benchmarks.cases --gpu $(CASE_FLAGS) tests/gpu/shapes tests/gpu/cases tests/cases

# The torch that people install today. It takes 6 GB, which uv unpacks much faster than pip.
newest: $(NEWEST)/uv
	$(NEWEST)/uv pip install --quiet --python $(NEWEST)/python --upgrade-package torch "torch>=2.16" \
		--group newest --editable .

# The last torch in which "nccl" is the older backend.
2.14: $(NEWEST)/uv
	$(NEWEST)/uv venv --quiet --allow-existing --python $(NEWEST)/python .venv-2.14
	$(NEWEST)/uv pip install --quiet --python .venv-2.14/bin/python "torch==2.14.*" --group newest --editable .

$(NEWEST)/uv:
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install --quiet uv

.PHONY: test-oldest test-pythons bench-trainers

# The newer huggingface_hub has a pytest plugin, which the older one lacks.
test-oldest: .venv-oldest/installed
	PYTHONPATH=$(CURDIR)/.venv-oldest $(PYTEST) -p no:huggingface_hub tests/remedy/test_frameworks.py

# Only these packages, which come before those of .venv on the path.
.venv-oldest/installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv-oldest --group oldest
	touch $@

# Python's counters differ from release to release. conda-forge has small builds of torch, though none for 3.15.
MAMBA ?= micromamba
PYTHONS := $(addprefix .venv-py,3.12 3.13 3.14 3.15)
test-pythons: .venv/installed $(PYTHONS)
	PATH="$$PATH$$(printf ':$(CURDIR)/%s/bin' $(PYTHONS))" $(PYTEST) tests/divergence

.venv-py3.15: TORCH =
.venv-py%: TORCH ?= "pytorch=*=cpu_generic*" numpy
.venv-py%:
	$(MAMBA) create --quiet --yes --no-pyc --prefix $(CURDIR)/$@ --channel conda-forge "python=$*" $(TORCH)

bench-trainers: newest
	$(NEWEST)/python -m benchmarks.trainers $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip 25.1 is the first to read dependency groups.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev --editable ".[apprise,metrics]"
	touch $@

.venv-quick/installed: pyproject.toml
	$(PYTHON) -m venv .venv-quick
	.venv-quick/bin/pip install --quiet "pip>=25.1"
	.venv-quick/bin/pip install --quiet --group quick --editable ".[apprise,metrics]"
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet "pip>=25.1"
	.venv-demo/bin/pip install --quiet --group demo --editable .
	touch $@
