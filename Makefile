# Every target sets up what it needs, in virtual environments inside this folder.
PYTHON ?= python3
BIN := .venv/bin
SANITIZED := .venv-sanitize
PEERS := .venv-peers
TORCH ?= torch==2.13.0

BUILD_NEEDS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,) cmake ninja
CPP := $(shell find csrc -name '*.cpp')
CPP_TESTS := $(wildcard tests/core/*.cpp)
HEADERS := $(shell find csrc -name '*.hpp')
SOURCES := pyproject.toml CMakeLists.txt $(CPP) $(HEADERS) $(wildcard kvcore/*.py kvcore/*.p[xy][xdi])

.PHONY: install demo test sanitize lint format bench microbench clean
install: .venv/installed

.venv/tools $(SANITIZED)/tools: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(BUILD_NEEDS)
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

# TORCH is the release that the tests are run with.
.venv/extras: .venv/tools | install
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[all]' $(TORCH)
	touch $@

demo: install
	$(BIN)/kvcore replay --blocks 1000,5000,20000,100000

# vLLM and Dynamo without their dependencies, where only the tests of the event stream look.
.venv/interop/installed: tests/cluster/requirements-peers.txt | .venv/tools
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	mkdir -p $(@D) && touch $@

test: install .venv/extras .venv/interop/installed
	$(BIN)/pytest $(ARGS)

# The core's tests again, on an ordinary (not editable) install built with ASan and UBSan.
$(SANITIZED)/installed: $(SANITIZED)/tools $(SOURCES) $(CPP_TESTS)
	$(@D)/bin/pip install --quiet --no-build-isolation '.[test]' \
		--config-settings=build-dir=build/sanitize --config-settings=install.strip=false \
		--config-settings=cmake.build-type=Debug \
		--config-settings=cmake.define.KVCORE_SANITIZE=address,undefined \
		--config-settings=cmake.define.KVCORE_WERROR=ON \
		--config-settings=cmake.define.KVCORE_STRESS=ON
	touch $@

sanitize: $(SANITIZED)/installed
	build/sanitize/stress
	build/sanitize/router_stress
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
		$(SANITIZED)/bin/pytest --capture=sys tests/alloc tests/index tests/manager tests/bindings \
		tests/kernels tests/cluster/test_router_*.py $(ARGS)

FUZZ ?= traces records events handoff
.PHONY: fuzz
fuzz: install
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[events]' 'atheris>=3'
	for name in $(FUZZ); do $(BIN)/python tests/fuzz/run_fuzzer.py $$name $(ARGS) || exit; done

.venv/linters: .venv/tools | install
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[lint]'
	touch $@

lint: install .venv/extras .venv/linters
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(CPP_TESTS) $(HEADERS)
	echo $(CPP) | xargs -n 1 -P 2 $(BIN)/clang-tidy --quiet -p "$$(ls -dt build/cp* | head -n 1)"

format: .venv/linters
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP) $(CPP_TESTS) $(HEADERS)

$(PEERS)/installed: bench/requirements-peers.txt bench/requirements-peers-engines.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet -r bench/requirements-peers.txt
	$(PEERS)/bin/pip install --quiet --no-deps -r bench/requirements-peers-engines.txt
	touch $@

bench: install $(PEERS)/installed
	$(BIN)/python -m bench.compare $(ARGS)

microbench: install .venv/extras
	$(BIN)/pytest bench/micro --benchmark-columns=min,median --benchmark-sort=name $(ARGS)

clean:
	rm -rf build .venv $(SANITIZED) $(PEERS)
