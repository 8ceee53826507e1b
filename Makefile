# Every target sets up what it needs, in .venv and .cache.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Each of the tests' processes would otherwise compile rankup again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow incidents lint integration test-kubernetes soak

demo: $(VENV)/.demo
	$(BIN)/rankup demo

# Many tests mostly wait, so 2 cores keep 3 workers going.
test: $(VENV)/.dev $(VENV)/.quick
	$(BIN)/pytest -n 3 --dist loadfile -m 'not (slow or integration or serving)' $(ARGS)

# The rest: other projects' launchers and trainers, and what takes a minute on simulated GPUs.
test-slow: $(VENV)/.dev $(VENV)/.quick integration simulator
	$(BIN)/pytest -n 3 --dist loadfile -m 'slow or integration' $(ARGS)

# examples/recover.yaml on a real control plane. Needs root, and a conda client, which CONDA names.
CONDA ?= micromamba
test-kubernetes: $(VENV)/.dev $(VENV)/.quick .cache/kubernetes/bin/kube-apiserver
	$(BIN)/pytest tests/kubernetes $(ARGS)

.cache/kubernetes/bin/kube-apiserver:
	$(CONDA) create --quiet --yes --prefix $(abspath .cache/kubernetes) --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd

# Needs root. ARGS picks seeds. See docs/tested.md.
soak: $(VENV)/.integration $(VENV)/.quick
	$(BIN)/python -m tests.soak $(ARGS)

# Needs root, and Open MPI. See docs/tested.md.
incidents: simulator $(VENV)/.mpi
	$(BIN)/python -m tests.gpu.incidents $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The other projects that tests drive. Without them those tests skip.
integration: $(VENV)/.integration .cache/chainer/.done .cache/nccl/.done

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.pip
	$(PIP) --editable . --group torch
	touch $@

$(VENV)/.mpi: $(VENV)/.demo
	$(PIP) mpi4py
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.demo
	$(PIP) --group dev
	touch $@

$(VENV)/.integration: pyproject.toml $(VENV)/.dev
	$(PIP) --group integration
	touch $@

%/.quick: tests/support/quick_torch.py
	cp $< $*/lib/python3*/site-packages/
	cd $*/lib/python3*/site-packages && \
		echo 'import os; "PYTEST_CURRENT_TEST" in os.environ and __import__("quick_torch")' > quick_torch.pth
	touch $@
$(VENV)/.quick: | $(VENV)/.pip

# Chainer's last release needs an old NumPy, so it gets an environment of its own.
.cache/chainer/.done:
	$(PYTHON) -m venv .cache/chainer
	.cache/chainer/bin/pip install --quiet 'numpy<1.24' 'setuptools<70' wheel
	.cache/chainer/bin/pip install --quiet --no-build-isolation chainer==7.8.1 mpi4py
	touch $@

.cache/nccl/.done: | $(VENV)/.pip
	$(PIP) --no-deps --upgrade --target .cache/nccl/old nvidia-nccl-cu12==2.18.1
	$(PIP) --no-deps --upgrade --target .cache/nccl/new nvidia-nccl-cu12==2.32.7
	touch $@

include tests/backend/backend.mk
include tests/gpu/simulator/simulator.mk
include tests/serving/serving.mk
