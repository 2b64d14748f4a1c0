PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST_ARGS ?=
MARKS ?= not slow and not release
# Many tests wait for another process, so two cores have room for three.
WORKERS ?= 3

# Nothing that runs here may reach beyond loopback, or look for a real TPU.
export WANDB_MODE := offline
export WANDB_ERROR_REPORTING := false
export WANDB_X_DISABLE_STATS := true
export TPU_SKIP_MDS_QUERY := 1
export TPU_ACCELERATOR_TYPE := v3-8
export PJRT_DEVICE := CPU

.PHONY: demo test test-slow test-release lint bench soak test-matrix

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[xla,test]'
	touch $@

$(VENV)/installed-for-demo: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[xla]' matplotlib
	touch $@

demo: $(VENV)/installed-for-demo
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && $(BIN)/python -m lightning_wandb_xla emulate --layout v3-8 ../../examples/train.py
	$(BIN)/lightning-wandb-xla show build/demo
	$(BIN)/python examples/plot_run.py build/demo build/demo/demo.png

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --require-xla

test: lint
	$(PYTEST) -m "$(MARKS)" $(PYTEST_ARGS)

test-slow: $(VENV)/installed
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-release: $(VENV)/installed
	$(PYTEST) -m release $(PYTEST_ARGS)

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py --chart docs/performance.png

soak: $(VENV)/installed
	$(BIN)/python tests/soak.py

test-matrix:
	PYTHON=$(PYTHON) bash tests/matrix.sh $(ROWS)
