# Tests, linters and benchmarks.
TOOLS     := build/tools
REFERENCE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gradpipe/reference
SANITIZE  := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZED := $(MAKE) --no-print-directory BUILD=build/sanitized CFLAGS='$(SANITIZE)' NVCC=
WORKERS   := --dist worksteal -n $(shell nproc | awk '{print ($$1 > 8 ? 8 : $$1)}')
# These tests spend some of their time waiting for the disk or for a timer.
WAITING   := --dist worksteal -n $(shell nproc | awk '{print ($$1 > 6 ? 8 : $$1 + 2)}')
PYTEST    := GRADPIPE_BIN=$(BUILD)/bin $(TOOLS)/bin/python -m pytest $(WAITING)
# A stage ends without freeing, so leaks are left to the unit tests.
# Some tests do not work under the sanitizers, so any skip is let through.
PYTEST_SANITIZED := STRICT= ASAN_OPTIONS=detect_leaks=0 GRADPIPE_BIN=build/sanitized/bin $(TOOLS)/bin/python -m pytest $(WAITING)
PYTEST_PARITY    := GRADPIPE_BIN=$(BUILD)/bin OMP_NUM_THREADS=1 $(REFERENCE)/bin/python -m pytest $(WORKERS)
# No test spends its time in these, and under the sanitizers they compile in half the time without optimisation.
# Their warnings are left to the plain build.
UNOPTIMISED := supervisor stages/checkpointer stages/logger stages/server stages/trainer lib/hub lib/models lib/remote
$(foreach folder,$(UNOPTIMISED),build/sanitized/obj/$(folder)/%): override CFLAGS += -O0 -w

.PHONY: tools test test-programs test-unit test-cuda test-pipeline unit host-runner unit-cuda sanitized-programs \
        sanitized-unit test-sanitized parity reference-env reference-values bench chaos docs tidy style lint format

tools: $(TOOLS)/installed
$(TOOLS)/installed: tests/requirements.txt
	python3 -m venv $(TOOLS)
	$(TOOLS)/bin/pip install -q -r $<
	@touch $@

build/duckdb: # for the tests of Parquet, which skip without it
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge libduckdb || rm -rf $@; fi

# For the tests of GGUF files, which skip without them. llama.cpp's largest part is the MKL that PyTorch has brought.
build/llama.cpp: PACKAGE := llama.cpp=9222=cpu*
build/ollama: PACKAGE := ollama=0.24.0=cpu*
build/llama.cpp build/ollama:
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge '$(PACKAGE)' || rm -rf $@; fi

UNIT_SOURCES := $(shell find tests/unit -name 'test_*.c')
UNIT_TESTS   := $(addprefix $(BUILD)/tests/,$(basename $(notdir $(UNIT_SOURCES))))
$(foreach source,$(UNIT_SOURCES),$(eval $(BUILD)/tests/$(basename $(notdir $(source))): $(call objects,$(source))))

# A test of a program's own code takes what it needs from an archive of that program.
$(BUILD)/obj/%.a: $$(call all_objects,$$*)
	@rm -f $@
	@$(AR) qcs $@ $^
$(BUILD)/tests/test_manifest $(BUILD)/tests/test_budget $(BUILD)/tests/test_spawn: $(BUILD)/obj/supervisor.a
$(BUILD)/tests/test_rules_and_types: $(call objects,tests/recipes/optimizer.c tests/recipes/weight_type.c)
$(BUILD)/tests/test_rows: $(BUILD)/obj/stages/loader.a
$(BUILD)/tests/test_remote: $(BUILD)/obj/stages/server.a
$(BUILD)/tests/test_objectives: $(call objects,tests/recipes/objective.c)
$(BUILD)/tests/test_cuda_graph $(BUILD)/tests/test_summary: $(BUILD)/obj/stages/trainer.a
SIMULATED := $(call objects,tests/unit/simulator.c) $(BUILD)/obj/stages/averager.a
$(BUILD)/tests/test_swarm: $(SIMULATED)
$(UNIT_TESTS): $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $(filter %.o,$^) $(filter-out %.o $(LIBRARY),$^) $(LIBRARY) $(LINK) -lcmocka \
	    -Wl,--dynamic-list=lib/compute/plugin.symbols -o $@

include tests/fuzz/fuzz.mk

# The CUDA plug-in's own sources, compiled for the CPU; see tests/host_runner/fibers.h.
HOST_RUNNER := $(BUILD)/host-runner/cuda.so
RUNNER_CXX  := -Itests/host_runner $(COMPILE_CXX) -mf16c -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas
$(BUILD)/obj/%.runner.o: % tests/tests.mk
	@mkdir -p $(@D)
	$(CXX) $(RUNNER_CXX) $(CFLAGS) -MMD -MP -x c++ -c $< -o $@
# It only switches stacks, and under the sanitizers would take most of the time.
$(BUILD)/obj/tests/host_runner/fibers.cpp.runner.o: override CFLAGS := -O2 -g1
$(HOST_RUNNER): $(patsubst %,$(BUILD)/obj/%.runner.o,$(CUDA_SOURCES) $(wildcard tests/host_runner/*.cpp))
	@mkdir -p $(@D)
	$(CXX) $(CFLAGS) -shared $^ -o $@

RUNNER_CUDNN := $(BUILD)/host-runner/cudnn.so
$(RUNNER_CUDNN): $(BUILD)/obj/tests/host_runner/cudnn/plug_in.cpp.runner.o $(HOST_RUNNER)
	$(CXX) $(CFLAGS) -shared $< -L$(@D) -l:cuda.so -Wl,-rpath,'$$ORIGIN' -o $@

# The same, in a folder that also has the NCCL plug-in, over a stand-in.
RUNNER_NCCL := $(BUILD)/host-runner/with-nccl/nccl.so
RUNNER_CXX  += -Itests/host_runner/nccl
$(RUNNER_NCCL): $(patsubst %,$(BUILD)/obj/%.runner.o,lib/parallel/nccl/library.cpp tests/host_runner/nccl/collectives.cpp) $(HOST_RUNNER)
	@mkdir -p $(@D)
	ln -sf ../cuda.so ../cudnn.so $(@D)
	$(CXX) $(CFLAGS) -shared $(filter %.o,$^) -L$(@D) -l:cuda.so -Wl,-rpath,'$$ORIGIN' -o $@

host-runner: $(HOST_RUNNER) $(RUNNER_CUDNN) $(RUNNER_NCCL)

$(BUILD)/tests/%.passed: $(BUILD)/tests/%
	@scripts/run-unit-test $<
unit: $(UNIT_TESTS:%=%.passed)

unit-cuda: $(BUILD)/tests/test_kernels $(BUILD)/tests/test_generator host-runner
	GRADPIPE_PLUGINS=$(BUILD)/host-runner scripts/run-unit-test $< cuda
	GRADPIPE_PLUGINS=$(BUILD)/host-runner scripts/run-unit-test $(BUILD)/tests/test_generator cuda

$(BUILD)/tests/fail_nth.so: tests/support/fail_nth.c
	@mkdir -p $(@D)
	$(CC) $(COMPILE) -O1 -fPIC -shared $< -ldl -o $@

$(BUILD)/tests/relay $(BUILD)/tests/load_plugins: $(BUILD)/tests/%: $(BUILD)/obj/tests/support/%.o $(LIBRARY)
	$(call link)

$(BUILD)/tests/gradpipe-bell: $(call objects,tests/recipes/stage.c) $(LIBRARY)
	$(call link)

chaos: all tools
	GRADPIPE_BIN=$(BUILD)/bin $(TOOLS)/bin/python tests/support/chaos.py $(CHAOS)

# BEFORE is the build folder of the commit to compare with, after `make all host-runner` there.
.PHONY: same-bits
same-bits: all tools host-runner
	GRADPIPE_BIN=$(BEFORE)/bin $(TOOLS)/bin/python tests/support/same_bits.py --save $(BUILD)/bits-before.json
	GRADPIPE_BIN=$(BUILD)/bin $(TOOLS)/bin/python tests/support/same_bits.py --against $(BUILD)/bits-before.json

# Here and below the long jobs are named first, so that no core waits for one at the end.
HELPERS := $(addprefix $(BUILD)/tests/,fail_nth.so relay load_plugins test_kernels gradpipe-bell)
test-programs: tools $(PLUGINS) host-runner all $(HELPERS)

# The kernels are also tested as they are shipped, since they depend on how they are compiled. Under the sanitizers
# they get few seeds here, and all of them in `make test-long`.
test-unit: unit-cuda $(BUILD)/tests/test_kernels.passed sanitized-unit
sanitized-unit:
	+FEW_SEEDS=1 $(SANITIZED) unit

test-cuda: test-programs
	$(PYTEST) tests/cuda

test-pipeline: test-programs build/duckdb
	$(PYTEST) tests/pipeline

# One after the other, since each of them uses every core.
test: test-programs
	+$(MAKE) --no-print-directory test-unit
	+$(MAKE) --no-print-directory test-cuda
	+$(MAKE) --no-print-directory test-pipeline

sanitized-programs:
	+$(SANITIZED) host-runner all $(addprefix build/sanitized/tests/,relay load_plugins)

test-sanitized: test-programs sanitized-programs
	$(PYTEST_SANITIZED) tests/pipeline

include tests/long.mk

build/slurm/unpacked:
	scripts/fetch-slurm $(@D)

.PHONY: test-cluster
test-cluster: all tools build/slurm/unpacked
	GRADPIPE_BIN=$(BUILD)/bin $(TOOLS)/bin/python -m pytest tests/cluster

reference-env:
	@scripts/reference-env $(REFERENCE)

parity: all reference-env build/llama.cpp
	$(PYTEST_PARITY) tests/parity

reference-values: reference-env
	PYTHONPATH=tests/support $(REFERENCE)/bin/python tests/support/torch_reference.py $(CASES)

$(BUILD)/bench/%: $(BUILD)/obj/bench/%.o $(LIBRARY)
	$(call link)

bench: $(BUILD)/bench/image_sink $(BUILD)/bench/gradient_source $(BUILD)/bench/tokenizer $(BUILD)/bench/matmul
bench: all reference-env build/llama.cpp $(BUILD)/bench/peak
	$(REFERENCE)/bin/python bench/run.py --build $(BUILD) $(BENCH)

.PHONY: bench-builds
bench-builds: all reference-env
	$(REFERENCE)/bin/python bench/two_builds.py $(BEFORE) $(BUILD) $(BENCH)

.PHONY: bench-swarm
bench-swarm: all tools $(BUILD)/tests/relay
	GRADPIPE_BIN=$(BUILD)/bin PYTHONPATH=tests/support $(TOOLS)/bin/python bench/swarm.py $(BENCH)

.PHONY: bench-remote
bench-remote: all tools $(BUILD)/tests/relay
	GRADPIPE_BIN=$(BUILD)/bin PYTHONPATH=tests/support $(TOOLS)/bin/python bench/remote.py $(BENCH)

docs: all
	python3 scripts/option_reference.py $(BUILD)/bin >docs/options.md

C_FILES   := $(shell find lib stages supervisor tests bench -name '*.[ch]')
CXX_FILES := $(shell find lib tests -name '*.cu' -o -name '*.cpp')
# The sources that need NVIDIA's own headers are left to the compilers' warnings.
TIDIED := $(patsubst %.c,$(BUILD)/tidy/%.ok,$(filter %.c,$(C_FILES))) \
          $(patsubst %,$(BUILD)/tidy/%.cxx.ok,$(CUDA_SOURCES) $(wildcard tests/host_runner/*.cpp tests/host_runner/*/*.cpp))

# The analyser follows a function for this many steps; at its own limit the lint takes four times as long.
ANALYSER_STEPS ?= 20000
ANALYSER := -Xclang -analyzer-config -Xclang max-nodes=$(ANALYSER_STEPS)
$(BUILD)/tidy/lib/compute/cpu/%.ok: COMPILE += $(FLAGS_avx512) -DISA=avx512
$(BUILD)/tidy/%.ok: %.c $(filter %.h,$(C_FILES)) .clang-tidy
	@mkdir -p $(@D)
	@clang-tidy --quiet $< -- $(COMPILE) $(ANALYSER) -Wreserved-identifier >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

# CUDA's own names start with underscores, so reserved ones are let through.
$(BUILD)/tidy/%.cxx.ok: % $(filter %.h,$(C_FILES)) .clang-tidy
	@mkdir -p $(@D)
	@clang-tidy --quiet --checks='-clang-analyzer-*' $< -- -x c++ $(RUNNER_CXX) \
	    -Wno-unknown-attributes >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

lint: tidy style
tidy: $(TIDIED)
style: tools
	clang-format --dry-run -Werror $(C_FILES) $(CXX_FILES)
	scripts/check-includes
	shellcheck $$(grep -ls '^#!/bin/sh' scripts/* .ci/run) scripts/completion.bash
	$(TOOLS)/bin/ruff check -q .
	$(TOOLS)/bin/ruff format -q --check .
	$(TOOLS)/bin/mypy bench scripts examples

format: tools
	clang-format -i $(C_FILES) $(CXX_FILES)
	$(TOOLS)/bin/ruff check -q --select I --fix .
	$(TOOLS)/bin/ruff format -q .
