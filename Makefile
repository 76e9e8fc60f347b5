PYTHON ?= python3
VENV ?= .venv
BIN ?= $(VENV)/bin

# The system's MPI comes first. Without one, the MPICH wheel brings a library and its launcher.
SYSTEM_MPIRUN := $(shell PATH="$$(echo "$$PATH" | tr : '\n' | grep -vxF '$(abspath $(BIN))' | paste -sd: -)" command -v mpirun)
EXTRAS := dev,data,hf,plot,tensorboard$(if $(SYSTEM_MPIRUN),,$(shell echo ,mpich))
MPIRUN ?= $(or $(SYSTEM_MPIRUN),$(BIN)/mpirun)

# Open MPI refuses root and more ranks than cores unless told otherwise. MPICH ignores these.
export OMPI_ALLOW_RUN_AS_ROOT = 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1
export OMPI_MCA_rmaps_base_oversubscribe = 1
export PRTE_MCA_rmaps_default_mapping_policy = :oversubscribe

# Without stored bytecode, every worker would rewrite the tests' assertions again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/python -m pytest -q
PARALLEL := -n auto --dist worksteal
# The workers fill the cores already, so the peers' own threads would only spin.
FOR_PEERS := OMP_NUM_THREADS=1 JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/jax-cache \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
MPICH := $(abspath $(VENV))/mpich
MULTI_RANK_TESTS := tests/distributed tests/cli/test_ranks.py tests/models/test_ranks.py \
	tests/exact/test_ranks.py tests/training/test_stopping.py tests/preflight/test_ranks.py
VERDICT = $(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu \
	$(if $(OUT),--out '$(OUT)') $(if $(WHEELS),--wheels '$(WHEELS)') $(OPTIONS)

.PHONY: demo test test-mpich test-install test-peers test-cuda test-arm test-sweeps lint bench
.PHONY: test-hosts gpu-verdict test-gpu bench-gpu

# Open MPI would pin each rank to one core. MPICH takes the flag too.
demo: $(VENV)/.base
	$(MPIRUN) --bind-to none -n 2 $(BIN)/ruda-np train --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.base
	$(PYTEST) $(PARALLEL) --ignore tests/peers --ignore tests/cuda --ignore tests/install \
		--ignore tests/sweeps --ignore tests/hosts

# The tests that use several ranks, on the MPICH wheel, whichever MPI the system has.
test-mpich: $(MPICH)/bin/mpirun
	MPIRUN=$< MPI4PY_LIBMPI=$(MPICH)/lib/libmpi.so.12 $(PYTEST) $(PARALLEL) $(MULTI_RANK_TESTS)

# Jobs across network namespaces, on both MPIs. If the hosts cannot be made, -rs says why.
test-hosts: $(MPICH)/bin/mpirun
	$(PYTEST) $(PARALLEL) -rs tests/hosts
	MPIRUN=$< MPI4PY_LIBMPI=$(MPICH)/lib/libmpi.so.12 $(PYTEST) $(PARALLEL) -rs tests/hosts

test-install: $(VENV)/.base
	$(PYTEST) tests/install

test-peers: $(VENV)/.peers
	$(FOR_PEERS) $(PYTEST) $(PARALLEL) tests/peers

test-cuda: $(VENV)/.cuda-test
	$(PYTEST) $(PARALLEL) tests/cuda

# The stand-in for CuPy gets a process of its own.
test-sweeps: $(VENV)/.peers $(VENV)/.cuda-test
	$(FOR_PEERS) $(PYTEST) $(PARALLEL) tests/sweeps --ignore tests/sweeps/test_cuda.py
	$(PYTEST) $(PARALLEL) tests/sweeps/test_cuda.py

test-arm: $(VENV)/.base
	tests/exact/on_arm.sh $(BIN)/python $(abspath $(VENV))/arm

# The GPU targets install nothing, so that they run from a bare checkout without a network.
gpu-verdict:
	$(VERDICT)

test-gpu:
	$(VERDICT) --parts all-tests

bench-gpu:
	$(VERDICT) --parts all-bench

lint: $(VENV)/.base
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	$(BIN)/python -m bench $(ROWS)

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/.peers $(VENV)/.cuda-test: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS),$*]'
	touch $@

$(MPICH)/bin/mpirun: | $(VENV)/.base
	$(BIN)/python -m pip install --quiet --ignore-installed --prefix $(MPICH) mpich
