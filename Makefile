PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test quick docs lint bench bench-full

demo: .venv/core
	@echo "Five thousand steps show the machinery at work. Learning a game takes millions."
	$(BIN)/replaybank train PongNoFrameskip-v4 --steps 5000

# The kernels check no bounds, so their tests run a second time with the checks compiled in.
test: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
	OMP_NUM_THREADS=1 NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		tests/codec tests/sampling tests/storage/test_frames.py \
		tests/buffers/test_bad_files.py tests/buffers/test_state_machine.py

# The core's tests, in under a minute once the kernels are compiled.
quick: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		tests/bank/test_bank.py tests/bank/test_sequences.py tests/buffers/test_replay.py tests/sampling \
		tests/storage/test_frames.py tests/test_package.py

docs: .venv/test
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.scenes
	$(BIN)/python -m benchmarks.bank
	$(BIN)/python -m benchmarks.options
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.envs
	$(BIN)/python -m benchmarks.tianshou_buffer
	$(BIN)/python -m benchmarks.ray_workers

bench-full: .venv/bench
	$(BIN)/python -m benchmarks.full_size
	$(BIN)/python -m benchmarks.disk

# torch goes in first, at its pinned version, so that nothing else pulls in another build.
.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/test .venv/bench: .venv/core
	$(INSTALL) --editable ".[$(@F)]"
	touch $@
