# The Makefile of the archive that `make bundle` packs. Nothing needs building; `./gpu-check --help` has the options.
CHECK_OPTIONS = $(if $(LOGS),--logs "$(LOGS)") $(if $(PARTS),--parts "$(PARTS)") $(if $(STEPS),--steps "$(STEPS)") $(CHECK)

.PHONY: gpu-check bench-gpu

gpu-check:
	@./gpu-check $(CHECK_OPTIONS)

bench-gpu:
	@./gpu-check --steps bench --seconds 1800 --bench="--only all $(BENCH)" $(CHECK_OPTIONS)
