SOAK_SECONDS ?= 600

.PHONY: soak siege

soak: install
	$(BIN)/python -m benchmarks.soak --seconds $(SOAK_SECONDS) $(ARGS)

siege: install
	$(BIN)/python -m benchmarks.siege $(ARGS)
