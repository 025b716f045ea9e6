# make demo    train and evaluate an agent
# make test    run the tests; ARGS="test/data -x" goes to pytest
# make test-quick   the part of them that test/quick.txt lists, in about two minutes
# make lint    ruff, mypy and import-linter
# make docs    build the site into site/
# make speed   time rlkit beside its peers; ARGS="--only dqn" goes to benchmarks/speed.py
# make check-gpu   test and time the CUDA path, in under ten minutes
# make check-aarch64   try the native path on an emulated Arm; needs Debian's qemu-user-static
# Each first installs what it needs into .venv.
# make check-install   install the last commit outside the clone, with no extras, and train there

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: check-aarch64 demo test test-quick lint docs speed check-gpu check-install
.NOTPARALLEL:

demo: $(VENV)/.core
	$(BIN)/rlkit train ppo CartPole-v1

# onnxruntime sends telemetry unless it is told not to. Tests start many processes, and where
# Python may not write bytecode, each would compile rlkit anew.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q rlkit
	OMP_NUM_THREADS=1 ORT_DISABLE_TELEMETRY=1 $(BIN)/python -m pytest -n 2 $(ARGS)

test-quick:
	$(MAKE) test ARGS="-q @test/quick.txt $(ARGS)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy rlkit
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

speed: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

check-gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

check-aarch64: $(VENV)/.core
	scripts/check-aarch64 $(BIN)/python $(VENV)/aarch64

check-install:
	scripts/check-install $(PYTHON) $(TORCH)

# torch goes in first and alone, or pip would take the newest instead of the tested one.
$(VENV)/.core: setup.cfg Makefile
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rlkit needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q $(TORCH) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install -q $(TORCH) -e '.[atari,dev,docs,envpool,multiagent,offline,onnx,plot,ray,tune,video,wandb]'
	touch $@
