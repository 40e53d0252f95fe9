PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
CPP := $(shell find cpp tests/codec -name '*.cpp' -o -name '*.h')
CORE := CMakeLists.txt $(filter cpp/%,$(CPP)) $(shell find cpp -type d)
# The core is built with the tools in .venv, in a folder that stays, so only what has changed is compiled again.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --quiet --constraint constraints.txt \
	--no-build-isolation-package replaybank --config-settings-package replaybank:build-dir=build/editable
HEADERS := import nanobind, numpy, sysconfig; \
	print("", nanobind.include_dir(), numpy.get_include(), sysconfig.get_path("include"), sep=" -isystem ")
WHOLE_OPTIONS := -std=c++20 -march=native -I. -Icpp $$($(BIN)/python -c '$(HEADERS)')
FLOORS := .venv/floors
# The lower bounds of the dependencies and of sb3-contrib, as NAME==VERSION.
FLOOR_PINS := $(shell sed -n '/^dependencies/,/^contrib/s/.*"\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
FLOOR_PYTHON := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

ADDRESS_TESTS := tests/sanitizers/alarms.py --ignore tests/codec/test_processors.py tests/codec tests/sampling tests/storage/test_frames.py tests/test_core.py \
	$(addprefix tests/bank/test_,bank.py fuzz.py odd_inputs.py old_files.py races.py sequences.py windows.py)
THREAD_TESTS := tests/sanitizers/alarms.py tests/bank/test_races.py \
	tests/bank/test_threads.py -k "not number_of_threads"

# The installs compile no bytecode, which saves minutes, so Python has to keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick baseline address thread fuzz floors compilers docs lint bench bench-full

demo: .venv/sb3
	@echo "Five thousand steps show the machinery at work. Learning a game takes millions."
	$(BIN)/replaybank train PongNoFrameskip-v4 --steps 5000

test: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The build for every processor. The other tests use the best that this one runs.
baseline: .venv/test
	REPLAYBANK_BASELINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest \
		--ignore tests/codec/test_processors.py tests/codec tests/storage/test_frames.py tests/test_core.py

# AddressSanitizer and UBSan.
address: .venv/test
	OMP_NUM_THREADS=1 tests/sanitizers/run address -m pytest --capture=sys $(ADDRESS_TESTS)

# ThreadSanitizer.
thread: .venv/test
	OMP_NUM_THREADS=1 tests/sanitizers/run thread -m pytest --capture=sys $(THREAD_TESTS)

SEED ?= 1
ROUNDS ?= 20000
fuzz: .venv/test
	tests/sanitizers/run address -m tests.bank.fuzz --seed $(SEED) --rounds $(ROUNDS)

# A quick set of tests on the oldest versions that pyproject.toml allows.
# Those left out need EnvPool, a newer ale-py, and the dtypes of a newer SB3's rollouts.
floors: $(FLOORS)/installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/python -m pytest \
		-k "not (test_envpool or test_ale_vectors or test_a_rollout_pickle_of_version_2)" \
		tests/test_same_weights.py tests/test_package.py tests/test_warmup.py \
		$(addprefix tests/bank/test_,bank.py copying.py light.py sequences.py vectors.py) \
		tests/buffers/test_saving.py tests/agent/test_same_as_learn.py \
		tests/envs/test_vector_wrappers.py tests/envs/test_factory.py::test_every_wrapper_setting_gives_sb3s_frames

# The core's tests, in under a minute.
quick: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		tests/bank/test_bank.py tests/bank/test_sequences.py tests/buffers/test_replay.py tests/sampling \
		tests/storage/test_frames.py tests/test_package.py

docs: .venv/test
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

lint: .venv/test build/whole.cpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/clang-tidy --quiet build/whole.cpp -- $(WHOLE_OPTIONS)

# The oldest compilers that CMakeLists.txt names must accept the core.
compilers: .venv/tools build/whole.cpp
	g++-11 -fsyntax-only -fvisibility=hidden build/whole.cpp $(WHOLE_OPTIONS)
	clang++-14 -fsyntax-only build/whole.cpp $(WHOLE_OPTIONS)

build/whole.cpp: $(CORE)
	mkdir -p build
	printf '#include "%s"\n' $(filter-out %/module.cpp,$(filter cpp/%.cpp,$(CPP))) > $@

bench: .venv/bench
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.scenes
	$(BIN)/python -m benchmarks.leave_out
	$(BIN)/python -m benchmarks.first_run
	$(BIN)/python -m benchmarks.bank
	$(BIN)/python -m benchmarks.writers
	$(BIN)/python -m benchmarks.windows
	$(BIN)/python -m benchmarks.gpu --host-only
	$(BIN)/python -m benchmarks.options
	$(BIN)/python -m benchmarks.columns
	$(BIN)/python -m benchmarks.datasets
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.learner
	$(BIN)/python -m benchmarks.envs
	$(BIN)/python -m benchmarks.tianshou_buffer
	$(BIN)/python -m benchmarks.torchrl_storage
	$(BIN)/python -m benchmarks.ray_workers
	$(BIN)/python -m benchmarks.shared_bank

bench-full: .venv/bench
	$(BIN)/python -m benchmarks.full_size
	$(BIN)/python -m benchmarks.disk

.venv/tools: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt \
		cmake nanobind ninja numpy scikit-build-core uv
	touch $@

.venv/core: .venv/tools $(CORE)
	@echo "Compiling the core. The first time, it takes about a minute."
	$(INSTALL) --reinstall-package replaybank --editable .
	touch $@

# torch goes in first, at its pinned version and from where pip is set to look, so that nothing pulls in another build.
.venv/sb3: .venv/tools | .venv/core
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt torch
	$(INSTALL) --editable ".[sb3]"
	touch $@

.venv/test .venv/bench: .venv/sb3
	$(INSTALL) --editable ".[$(@F)]"
	touch $@

# conda-forge has old Pythons, and a CPU build of torch that is a fraction of the size of pip's.
$(FLOORS)/packages: pyproject.toml
	rm -rf $(FLOORS)
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/$(FLOORS)" --channel conda-forge python=$(FLOOR_PYTHON) pip \
		"py$(filter torch==%,$(FLOOR_PINS))=cpu_generic*" $(filter numpy==%,$(FLOOR_PINS))
	$(FLOORS)/bin/python -m pip install --quiet --no-compile $(FLOOR_PINS) hypothesis psutil pytest pytest-xdist
	touch $@

# These tests are short, so a core that is quick to compile serves them best.
$(FLOORS)/installed: $(FLOORS)/packages $(CORE)
	CXXFLAGS=-Og $(FLOORS)/bin/python -m pip install --quiet --no-compile --editable ".[contrib]" \
		--config-settings cmake.build-type=None --config-settings cmake.define.CMAKE_UNITY_BUILD=ON
	touch $@
