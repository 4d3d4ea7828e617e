# Every target sets up what it needs, in virtual environments inside this folder.
PYTHON ?= python3
BIN := .venv/bin
SANITIZED := .venv-sanitize
ENGINES := .venv-engines
DIST := $(CURDIR)/build/dist
CLANG ?= clang++
TORCH ?= torch==2.13.0

BUILD_NEEDS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,) cmake ninja
CPP := $(shell find csrc -name '*.cpp')
CPP_TESTS := $(wildcard tests/core/*.cpp tests/core/simulation/*.[ch]pp tests/core/simulation/*/*.hpp)
NATIVE := $(wildcard tests/native/*.c tests/native/*.cpp examples/c/*.c examples/cpp/*.cpp)
HEADERS := $(shell find csrc -name '*.hpp' -o -name '*.h')
SOURCES := pyproject.toml CMakeLists.txt $(CPP) $(HEADERS) $(wildcard cmake/* kvcore/*.py kvcore/*.p[xy][xdi])
CORE_TESTS := tests/alloc tests/index tests/manager tests/bindings tests/kernels

.PHONY: install demo test sanitize lint format bench microbench clean
.PHONY: sdist dist matrix python-3.10 python-3.13 free-threaded
install: .venv/installed

.venv/tools $(SANITIZED)/tools: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(BUILD_NEEDS)
	touch $@

# Only a verbose pip shows how far the build has come.
.venv/installed: .venv/tools $(SOURCES)
	$(BIN)/pip install --verbose --no-build-isolation --editable . \
		--config-settings=cmake.define.CMAKE_INSTALL_MESSAGE=NEVER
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

# vLLM and SGLang, in an environment of their own. Without compiled bytecode each start takes minutes.
$(ENGINES)/installed: tests/engines/requirements.txt tests/engines/requirements-engines.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r tests/engines/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps -r tests/engines/requirements-engines.txt
	touch $@

# kvcore goes in as an editable wheel of the build above, and must leave every package as it was.
# SGLang's HiCache compiles its hash function at the first start, with the ninja of that build.
.PHONY: engines
engines: install $(ENGINES)/installed
	rm -rf build/engines
	PATH="$(CURDIR)/$(BIN):$$PATH" python -c "from scikit_build_core.build import build_editable as build; \
		build('build/engines', {'cmake.define.CMAKE_INSTALL_MESSAGE': 'NEVER'})"
	$(ENGINES)/bin/pip uninstall --quiet --yes kvcore
	$(ENGINES)/bin/pip freeze > build/engines/before.txt
	$(ENGINES)/bin/pip install --quiet build/engines/*.whl
	$(ENGINES)/bin/pip freeze > build/engines/after.txt
	! grep --invert-match --line-regexp --fixed-strings -f build/engines/after.txt build/engines/before.txt
	PATH="$$PATH:$(CURDIR)/$(BIN)" $(ENGINES)/bin/python -m pytest --confcutdir=tests/engines $(or $(ARGS),tests/engines)

# The core's tests again, on an ordinary (not editable) install built with ASan and UBSan.
$(SANITIZED)/installed: $(SANITIZED)/tools $(SOURCES) $(CPP_TESTS) $(NATIVE)
	$(@D)/bin/pip install --quiet --no-build-isolation '.[test]' \
		--config-settings=build-dir=build/sanitize --config-settings=install.strip=false \
		--config-settings=cmake.build-type=Debug \
		--config-settings=cmake.define.KVCORE_SANITIZE=address,undefined \
		--config-settings=cmake.define.KVCORE_WERROR=ON \
		--config-settings=cmake.define.KVCORE_STRESS=ON
	touch $@

# Hypothesis itself is slow here, so the seeded walks stand in for the manager's state machines.
sanitize: $(SANITIZED)/installed
	build/sanitize/components
	build/sanitize/simulation --operations 1000000
	build/sanitize/simulation --operations 200000 --threads 4
	build/sanitize/router_stress
	build/sanitize/tests/native/c_test
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
		$(SANITIZED)/bin/pytest --capture=sys $(CORE_TESTS) tests/cluster/test_router_*.py \
		--deselect tests/manager/test_manager_machine.py::Test $(ARGS)

# $(call build_cpp,TARGETS,OPTIONS) builds without Python, in a folder named as the target.
define build_cpp
	$(BIN)/cmake --log-level=WARNING -G Ninja -B build/$@ -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
		-DKVCORE_STRESS=ON $(2)
	$(BIN)/cmake --build build/$@ --target $(1)
endef

.PHONY: simulate races
simulate: .venv/tools
	$(call build_cpp,simulation)
	build/$@/simulation --operations 100000000 $(ARGS)

# GCC's TSan cannot start where addresses are randomised as widely as newer kernels do.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
races: .venv/tools
	$(call build_cpp,simulation router_stress,-DCMAKE_BUILD_TYPE=Debug -DKVCORE_SANITIZE=thread)
	$(FIXED_ADDRESSES) build/$@/simulation --operations 300000 --threads 4 $(ARGS)
	$(FIXED_ADDRESSES) build/$@/router_stress

# Cross-compiles for 64-bit Arm, and runs the native tests in an emulator with Grace's 64 KiB pages.
# QEMU 9 and later keep the host's pages.
ARM := aarch64-linux-gnu
QEMU := QEMU_PAGESIZE=65536 qemu-aarch64 -cpu neoverse-n1 -L /usr/$(ARM)
.PHONY: arm kernel-bits
arm: kernel-bits
	$(call build_cpp,simulation router_stress components c_test kernel_bits,-DKVCORE_WERROR=ON \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_C_COMPILER=$(ARM)-gcc -DCMAKE_CXX_COMPILER=$(ARM)-g++)
	$(QEMU) build/$@/kernel_bits > build/$@/digests.txt
	diff build/kernel-bits/digests.txt build/$@/digests.txt
	$(QEMU) build/$@/components
	$(QEMU) build/$@/simulation --operations 200000
	$(QEMU) build/$@/simulation --operations 50000 --threads 4
	$(QEMU) build/$@/router_stress
	$(QEMU) build/$@/tests/native/c_test

kernel-bits: .venv/tools
	$(call build_cpp,kernel_bits,-DKVCORE_WERROR=ON)
	build/$@/kernel_bits > build/$@/digests.txt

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
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(CPP_TESTS) $(NATIVE) $(HEADERS)
	echo $(CPP) | xargs -n 1 -P 2 $(BIN)/clang-tidy --quiet -p "$$(ls -dt build/cp* | head -n 1)"

format: .venv/linters
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP) $(CPP_TESTS) $(NATIVE) $(HEADERS)

# What users install. Warnings are errors here, and with ccache the builds share the core's objects.
PACKAGED := dist python-3.10 python-3.13
$(PACKAGED): export CMAKE_ARGS := -DKVCORE_WERROR=ON
$(PACKAGED): export CMAKE_CXX_COMPILER_LAUNCHER := $(shell command -v ccache)
$(PACKAGED): export CCACHE_BASEDIR := $(DIST)
$(PACKAGED): export CCACHE_NOHASHDIR := 1
$(PACKAGED): export TMPDIR := $(DIST)/tmp
$(PACKAGED): export CMAKE_GENERATOR := Ninja
$(PACKAGED): export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
$(PACKAGED): export PATH := $(DIST)/tools/bin:$(PATH)
SDIST := $(DIST)/sdist/*.tar.gz

# $(call install_cleanly,PYTHON,WHAT) runs `kvcore replay` in a new environment, named as the target.
define install_cleanly
	$(1) -m venv --clear $(DIST)/$@
	$(DIST)/$@/bin/pip install --quiet --no-cache-dir $(2)
	cd $(DIST)/$@ && bin/kvcore replay --blocks 1000
endef

# $(call embed,OPTION) builds and runs the C and C++ programs on the kvcore that CMake finds by OPTION.
define embed
	rm -rf $(DIST)/embedded
	for folder in examples/c examples/cpp tests/native; do \
		cmake --log-level=WARNING -S $$folder -B $(DIST)/embedded/$$folder $(1) && \
		cmake --build $(DIST)/embedded/$$folder || exit 1; \
	done
	cd $(DIST)/embedded && examples/c/engine && examples/c/engine_shared && examples/cpp/engine
	$(DIST)/embedded/tests/native/c_test
endef

# $(call run_tests,ENVIRONMENT,TESTS)
define run_tests
	$(DIST)/$(1)/bin/pip install --quiet pytest hypothesis ml_dtypes cython setuptools
	$(DIST)/$(1)/bin/pytest --quiet $(2) $(ARGS)
endef

$(DIST)/tools/installed:
	mkdir -p $(DIST)/tmp
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet build auditwheel patchelf cibuildwheel cmake ninja
	touch $@

sdist: $(DIST)/tools/installed
	rm -rf $(DIST)/sdist
	$(DIST)/tools/bin/pyproject-build --sdist --outdir $(DIST)/sdist

# A wheel and a CMake install, both from the sdist, and the examples on each.
dist: sdist
	cibuildwheel --platform linux --print-build-identifiers
	rm -rf $(DIST)/source $(DIST)/wheel $(DIST)/prefix && mkdir $(DIST)/source
	tar -xf $(SDIST) -C $(DIST)/source --strip-components=1
	$(PYTHON) -m venv --clear $(DIST)/$@
	$(DIST)/$@/bin/pip wheel --quiet --no-deps --wheel-dir $(DIST)/wheel $(DIST)/source
	auditwheel repair --wheel-dir $(DIST)/wheel/repaired $(DIST)/wheel/*.whl
	$(call install_cleanly,$(PYTHON),$(DIST)/wheel/repaired/*.whl)
	$(call embed,-Dkvcore_DIR="$$($(DIST)/$@/bin/python -I -c 'import kvcore; print(kvcore.get_cmake_dir())')")
	$(call run_tests,$@,tests/native/cython_checks.py)
	cmake -S $(DIST)/source -B $(DIST)/source/build/plain $(CMAKE_ARGS)
	cmake --build $(DIST)/source/build/plain
	cmake --install $(DIST)/source/build/plain --prefix $(DIST)/prefix
	rm -rf $(DIST)/source
	$(call embed,-DCMAKE_PREFIX_PATH=$(DIST)/prefix)

# Other Pythons, which micromamba fetches, each with another way to install.
matrix: python-3.10 python-3.13 free-threaded

$(DIST)/pythons/%/bin/python: | $(DIST)/tools/installed
	micromamba create --quiet --yes --prefix $(DIST)/pythons/$* -c conda-forge \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)

# This one tests the last commit.
python-3.10: $(DIST)/pythons/3.10/bin/python
	$(call install_cleanly,$<,git+file://$(CURDIR))
	$(call run_tests,$@,$(CORE_TESTS))

python-3.13: export CXX := $(CLANG)
python-3.13: $(DIST)/pythons/3.13/bin/python sdist
	$(call install_cleanly,$<,$(SDIST))
	$(call run_tests,$@,$(CORE_TESTS))

free-threaded: $(DIST)/pythons/3.14t/bin/python
	$(MAKE) dist PYTHON=$<
	$(call run_tests,dist,$(CORE_TESTS))

bench: install $(ENGINES)/installed
	$(BIN)/python -m bench.compare $(ARGS)

microbench: install .venv/extras
	$(BIN)/pytest bench/micro --benchmark-columns=min,median --benchmark-sort=name $(ARGS)

clean:
	rm -rf build .venv $(SANITIZED) $(ENGINES)
