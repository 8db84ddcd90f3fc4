MODELS ?= HuggingFaceTB/SmolLM2-360M-Instruct

.PHONY: test-models

# Checks real checkpoints, by hub name or folder, against transformers and over HTTP.
test-models: install
	TRUEODDS_TEST_MODELS="$(MODELS)" $(BIN)/pytest --capture=no tests/engine/models/test_real_weights.py $(ARGS)
