# For cluster nodes: the relocatable archive, and the checks and the benchmark that need a GPU.
BUNDLE ?= $(BUILD)/gradpipe-bundle.tar.xz

.PHONY: bundle gpu-check bench-gpu gpu-rehearsal quality

bundle: all $(BUILD)/tests/test_kernels
	scripts/bundle $(BUILD) "$(BUNDLE)"

# A node that cannot build the plug-ins runs the programs and the checks of an archive that was brought to it.
CAN_BUILD     := $(and $(NVCC),$(shell pkg-config --exists $(PACKAGES) cmocka 2>/dev/null && echo yes))
GPU_CHECK     := scripts/gpu-check $(if $(CAN_BUILD),--build $(BUILD),--archive "$(BUNDLE)")
CHECK_OPTIONS  = $(if $(LOGS),--logs "$(LOGS)") $(if $(PARTS),--parts "$(PARTS)") $(if $(STEPS),--steps "$(STEPS)") $(CHECK)
gpu-check bench-gpu: $(if $(CAN_BUILD),all $(BUILD)/tests/test_kernels)

gpu-check:
	@$(GPU_CHECK) $(CHECK_OPTIONS)

bench-gpu:
	@$(GPU_CHECK) --steps bench --seconds 1800 --bench="--only all $(BENCH)" $(CHECK_OPTIONS)

# The same steps at tiny sizes, as a node gets them: from the archive, under a Python with only a node's packages. The
# host runner stands for the GPU, and PyTorch runs on the CPU.
REHEARSAL := $(abspath $(BUILD))/rehearsal
gpu-rehearsal: all reference-env $(BUILD)/tests/test_kernels host-runner
	rm -rf "$(REHEARSAL)/python"
	$(REFERENCE)/bin/python scripts/rehearsal_env.py "$(REHEARSAL)/python"
	scripts/bundle $(BUILD) "$(REHEARSAL)/bundle.tar"
	GRADPIPE_PLUGINS=$(dir $(HOST_RUNNER)) PYTHON="$(REHEARSAL)/python/bin/python" \
	    scripts/gpu-check --archive "$(REHEARSAL)/bundle.tar" --patience 5 $(CHECK_OPTIONS)

quality: all reference-env
	$(REFERENCE)/bin/python bench/quality.py --build $(BUILD) $(QUALITY)
