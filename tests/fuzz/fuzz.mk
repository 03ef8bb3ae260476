# `make fuzz` runs every target in turn under libFuzzer, and `make fuzz-NAME` one. It needs clang and its runtimes.
# What a run has learnt stays in build/fuzz/corpus for the next, and an input that fails goes to build/fuzz/found.
FUZZ_SECONDS ?= 120
FUZZ_NAMES   := $(notdir $(wildcard tests/fuzz/seeds/*))
FUZZED       := $(call objects,tests/fuzz/fuzz.c tests/fuzz/mutate.c tests/fuzz/targets/*.c) $(SIMULATED) \
                $(patsubst %,$(BUILD)/obj/%.a,supervisor stages/loader stages/logger stages/server)

$(BUILD)/tests/test_fuzz: $(FUZZED)

$(BUILD)/parsers.a: $(call all_objects,$(filter-out lib/compute,$(wildcard lib/*)) lib/compute/device.c lib/compute/ref)
	@rm -f $@
	@$(AR) qcs $@ $^

# What else a device needs comes from the ordinary build's library, and is not instrumented.
$(BUILD)/fuzzer: $(call objects,tests/fuzz/entry.c) $(FUZZED) $(BUILD)/parsers.a $(PLAIN_LIBRARY)
	$(CC) $(CFLAGS) -fsanitize=fuzzer $(filter %.o,$^) -Wl,--start-group $(filter %.a,$^) -Wl,--end-group \
	    $(filter-out -fopenmp,$(LINK)) -lgomp -lcmocka -o $@

.PHONY: fuzz fuzzer $(FUZZ_NAMES:%=fuzz-%)
fuzz: $(FUZZ_NAMES:%=fuzz-%)

# clang warns of structs that are initialised only in part, of loops that it cannot vectorise once instrumented, and of
# parameters that only OpenMP reads.
# Instrumented, a template that runs into the real limit on steps takes many seconds, and its mutants do the same.
fuzzer: $(LIBRARY)
	+$(MAKE) --no-print-directory BUILD=build/fuzz CC=clang NVCC= PLAIN_LIBRARY=$< build/fuzz/fuzzer \
	    CFLAGS='$(SANITIZE) -fsanitize=fuzzer-no-link -fno-openmp -Wno-missing-field-initializers -Wno-pass-failed \
	            -Wno-unused-parameter -DJINJA_STEP_LIMIT=20000'

$(FUZZ_NAMES:%=fuzz-%): fuzz-%: fuzzer
	@mkdir -p build/fuzz/corpus/$* build/fuzz/found
	FUZZ_TARGET=$* build/fuzz/fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -len_control=100 -timeout=30 \
	    -print_final_stats=1 $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) -artifact_prefix=build/fuzz/found/$*- \
	    build/fuzz/corpus/$* tests/fuzz/seeds/$*
