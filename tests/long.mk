# `make test-long`: what is too slow for CI. It runs as many parts at once as there are cores, goes on after a failure,
# and ends with the slowest tests and the time of each part. `make test-long LONG="swarm tidy"` runs only those.
LONG      ?= parity pipeline sanitized kernels architectures tidy swarm sharding cuda unit
LONG_LOGS := $(abspath $(BUILD))/long
ON_RUNNER := GRADPIPE_PLUGINS=$(BUILD)/host-runner

.PHONY: test-long long-programs
test-long:
	@rm -rf $(LONG_LOGS) && mkdir -p $(LONG_LOGS) && touch $(LONG_LOGS)/tests
	+@export STRICT=1 OMP_WAIT_POLICY=passive TEST_TIMES=$(LONG_LOGS)/tests; \
	scripts/timed $(LONG_LOGS)/parts build $(MAKE) -s -j$$(nproc) long-programs && $(MAKE) -s -k -j$$(nproc) $(LONG:%=timed-long-%); \
	code=$$?; echo "The slowest tests, by processor time:"; sort -rn $$TEST_TIMES | head -20; cat $(LONG_LOGS)/parts; exit $$code

long-programs: test-programs $(UNIT_TESTS) build/duckdb build/llama.cpp build/ollama reference-env

# A part's output is in build/long/PART.log, and is shown when it ends.
timed-long-%:
	+@scripts/timed $(LONG_LOGS)/parts $* $(MAKE) -s -k long-$* >$(LONG_LOGS)/$*.log 2>&1; \
	code=$$?; echo "== $*"; cat $(LONG_LOGS)/$*.log; exit $$code

long-parity:
	GRADPIPE_BIN=$(BUILD)/bin $(REFERENCE)/bin/python -m pytest -m long tests/parity

long-pipeline:
	$(PYTEST) -m long tests/pipeline

# The reports in Chromium, which long-pipeline includes.
.PHONY: test-browser
test-browser: test-programs
	$(PYTEST) -m long tests/pipeline/views/test_browser.py

long-cuda:
	$(PYTEST) -m long tests/cuda

# Under the sanitizers: the kernels of every table, and the CUDA back end in whole pipelines.
long-sanitized: sanitized-programs
	+$(SANITIZED) unit-cuda build/sanitized/tests/test_kernels.passed
	$(PYTEST_SANITIZED) tests/cuda

# Every architecture that nvcc knows, none of which may spill a register.
long-architectures:
	+$(if $(NVCC),$(MAKE) BUILD=build/architectures build/architectures/lib/gradpipe/cuda.so,echo "Skipped: there is no nvcc.")

long-tidy:
	+$(MAKE) BUILD=build/deep-lint NVCC= $(patsubst $(BUILD)/%,build/deep-lint/%,$(filter-out %.cxx.ok,$(TIDIED)))

# The C tests as they are optimised; CI runs them under the sanitizers.
long-unit: unit

long-kernels:
	$(ON_RUNNER) LONG_BATCHES=24 scripts/run-unit-test $(BUILD)/tests/test_kernels cuda 'long_*'

long-sharding:
	$(ON_RUNNER) scripts/run-unit-test $(BUILD)/tests/test_sharding cuda

long-swarm:
	SIMULATOR_SEEDS=300 scripts/run-unit-test $(BUILD)/tests/test_swarm
