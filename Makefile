# Each target makes the environment that it needs. PYTHON must be 3.10 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --durations=10
NEWEST := .venv-newest/bin
# What depends on torch's private parts: the probe's hooks, the recorders, doctor's trials and the main scenarios.
ON_NEWEST := tests/gpu/test_simulated.py::test_for_real tests/gpu/test_recorders.py tests/probe/test_failures.py \
	tests/scenarios/test_cases.py tests/scenarios/test_torch.py tests/doctor/test_trials.py

# The tests start hangdog hundreds of times, and it would be compiled for each.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-all test-gpu test-newest bench-nccl newest lint

demo: .venv-demo/installed
	.venv-demo/bin/hangdog demo

# Every test that starts no process and needs no torch.
quick: .venv-quick/installed
	.venv-quick/bin/pytest -q -p tests.support.quick -n 2 --dist worksteal -m "not slow and not gpu"

# Two at a time: most tests spend their time waiting for a job.
test: .venv/installed
	$(PYTEST) -n 2 --dist worksteal -m "not slow and not gpu"

test-all: .venv/installed
	$(PYTEST) -n 2 --dist worksteal -m "not gpu"

test-gpu: .venv/installed
	$(PYTEST) -m gpu

test-newest: newest
	$(NEWEST)/pytest --durations=10 -n 2 --dist worksteal -m "not slow and not gpu" $(ON_NEWEST)

# Every job with several ranks, on the simulated NCCL backend. FLAGS=--record renews their recordings.
bench-nccl: newest
	$(NEWEST)/uv pip install --quiet --python $(NEWEST)/python accelerate datasets mmengine torchdata transformers
	$(NEWEST)/python -m benchmarks.cases --nccl $(FLAGS) tests/gpu/shapes tests/gpu/cases tests/cases

# The torch that people install today. It takes 6 GB, which uv unpacks much faster than pip.
newest: $(NEWEST)/uv
	$(NEWEST)/uv pip install --quiet --python $(NEWEST)/python --upgrade-package torch "torch>=2.16" \
		--group newest --editable .

$(NEWEST)/uv:
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install --quiet uv

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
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
