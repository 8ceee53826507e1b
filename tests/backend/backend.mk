# The backend's C core, and the other ways to run the backend's tests. ARGS selects among them.
CORE := src/rankup/backend/_core.abi3.so
CORE_SOURCES := $(wildcard $(addprefix src/rankup/backend/core/,*.c *.h build.py))
SANITIZED := .cache/sanitized

.PHONY: core test-without-core test-sanitized test-installs test-pythons mpich

# Every editable install shares this file. Without a compiler, the backend runs in Python.
core demo test test-newest incidents simulator: $(CORE)
$(CORE): $(CORE_SOURCES)
	-$(PYTHON) src/rankup/backend/core/build.py

test-without-core: $(VENV)/.dev
	RANKUP_CORE=off $(BIN)/pytest $(or $(ARGS),tests/backend --ignore tests/backend/test_core.py)

# A copy of the package gets a core with ASan and UBSan. ASan must see C++ exceptions from its start.
test-sanitized: $(VENV)/.dev
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r src/rankup $(SANITIZED)
	CFLAGS='-g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all' \
		$(BIN)/python $(SANITIZED)/rankup/backend/core/build.py
	PYTHONPATH=$(abspath $(SANITIZED)) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest $(or $(ARGS),tests/backend)

test-installs: $(VENV)/.demo
	tests/backend/installs.sh $(BIN)/python

# The oldest and the newest that the README claims.
PYTHONS ?= 3.10 3.15
test-pythons: $(PYTHONS:%=.cache/python-%/bin/python) | $(BIN)/uv
	tests/backend/pythons.sh $(BIN)/uv $^

# A second MPI for benchmarks/backend.py. It stays off the path.
mpich: .cache/mpich/bin/mpirun
.cache/mpich/bin/mpirun:
	$(CONDA) create --quiet --yes --prefix $(abspath .cache/mpich) --channel conda-forge mpich

.cache/python-%/bin/python:
	$(CONDA) create --quiet --yes --prefix $(abspath .cache/python-$*) --channel conda-forge python=$*
