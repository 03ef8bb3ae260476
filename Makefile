# Builds gradpipe into build/bin. install.mk installs and packs it, and tests/tests.mk tests and measures it.
BUILD  ?= build
CFLAGS ?= -O2 -g
# CI sets STRICT=1, which makes each compiler's warnings errors.
WERROR := $(if $(STRICT),-Werror)

MSGPACK  := $(shell pkg-config --exists msgpack-c && echo msgpack-c || echo msgpack)
PACKAGES := libzmq $(MSGPACK) jansson liblz4 libzstd libxxhash libarchive zlib oniguruma libutf8proc nettle libjpeg libpng
# The optimizer is specified bit for bit, so the compiler may not fuse a multiply with an add on its own.
COMPILE  := -std=c11 -D_GNU_SOURCE -Ilib -iquote . -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes $(WERROR) \
            -fopenmp -ffp-contract=off -fno-math-errno $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES) libcurl))
LINK     := -fopenmp -Wl,--as-needed $(shell pkg-config --libs $(PACKAGES)) -lcsv -ledit -ldl -lm

# The files in lib/compute/cpu are compiled once for each instruction set; device_open picks one at run time.
ISAS       := sse2 avx2 avx512
FLAGS_sse2 :=
FLAGS_avx2 := -mavx2 -mfma -mf16c
FLAGS_avx512 := $(FLAGS_avx2) -mavx512f -mavx512vl -mavx512dq -mavx512bw

STAGES   := $(notdir $(wildcard stages/*))
PROGRAMS := $(BUILD)/bin/gradpipe $(STAGES:%=$(BUILD)/bin/gradpipe-%)
HELPER   := $(BUILD)/lib/gradpipe/parquet-helper
HELPER_SOURCES := stages/loader/parquet_helper
objects   = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(1)))
# Those of all C files in the folders, at any depth.
all_objects = $(call objects,$(sort $(shell find $(1) -name '*.c' ! -path 'lib/compute/cpu/*' ! -path '$(HELPER_SOURCES)/*')))
VECTORED := $(foreach isa,$(ISAS),$(patsubst %.c,$(BUILD)/obj/%.$(isa).o,$(wildcard lib/compute/cpu/*.c)))
LIBRARY  := $(BUILD)/libgradpipe.a
SHIPPED  := $(patsubst share/%,%,$(shell find share pipelines -type f))

.PHONY: all demo clean
.SECONDARY:
.DELETE_ON_ERROR:
.DEFAULT_GOAL := all
include cuda.mk
all: $(PROGRAMS) $(HELPER) $(PLUGINS) $(SHIPPED:%=$(BUILD)/share/gradpipe/%)

$(BUILD)/obj/%.o: %.c Makefile
	@mkdir -p $(@D)
	$(CC) $(COMPILE) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/obj/stages/logger/report/assets.o: $(wildcard stages/logger/report/*.css stages/logger/report/*.js)

define isa_rule
$(BUILD)/obj/%.$(1).o: %.c Makefile
	@mkdir -p $$(@D)
	$$(CC) $$(COMPILE) $$(CFLAGS) $$(FLAGS_$(1)) -DISA=$(1) -MMD -MP -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call isa_rule,$(isa))))

# `ar q`, because files in different folders share names.
$(LIBRARY): $(call all_objects,lib) $(VECTORED)
	@rm -f $@
	@$(AR) qcs $@ $^

define link
@mkdir -p $(@D)
$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LINK) $(1) -Wl,--dynamic-list=lib/compute/plugin.symbols -o $@
endef

$(BUILD)/bin/gradpipe: $(call all_objects,supervisor) $(LIBRARY)
	$(call link)

# It must not load ZeroMQ, which --as-needed sees to.
$(HELPER): $(call objects,$(HELPER_SOURCES)/*.c) $(LIBRARY)
	$(call link)

.SECONDEXPANSION:
$(BUILD)/bin/gradpipe-%: $$(call all_objects,stages/$$*) $(LIBRARY)
	$(call link)

$(BUILD)/share/gradpipe/pipelines/%: pipelines/%
	@install -D -m 644 $< $@

$(BUILD)/share/gradpipe/%: share/%
	@install -D -m 644 $< $@

# The plug-ins take minutes to build, which the demo spends only where they can run.
demo: $(PROGRAMS) $(SHIPPED:%=$(BUILD)/share/gradpipe/%) $(if $(shell command -v nvidia-smi),$(PLUGINS))
	$(BUILD)/bin/gradpipe run pipelines/pretrain.pipe run.dir=runs/demo
	$(BUILD)/bin/gradpipe generate runs/demo --prompt "One morning, the" --tokens 400 --temperature 0.6

clean:
	rm -rf $(BUILD)

include install.mk
include tests/tests.mk
include node.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
