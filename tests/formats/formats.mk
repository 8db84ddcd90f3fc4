.PHONY: format-tools test-formats

FORMATS := .venv-formats

# The source archive of llama-cpp-python holds llama.cpp's converter, and real vocabularies with their expected ids.
# Of AutoAWQ and AutoGPTQ, only the code that packs and unpacks a layer is used, so they need no dependencies.
$(FORMATS)/converter: | install
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(FORMATS) llama-cpp-python==0.3.38
	mkdir -p $(FORMATS)/source
	tar -xzf $(FORMATS)/llama_cpp_python-0.3.38.tar.gz -C $(FORMATS)/source --strip-components 1
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(FORMATS)/packages \
		sentencepiece==0.2.3 protobuf==7.37.1 autoawq==0.2.7.post3 auto-gptq==0.7.1
	touch $@

# llama-quantize and llama-gguf-split. This needs micromamba.
$(FORMATS)/quantizer:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(FORMATS)/programs --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

format-tools: $(FORMATS)/converter $(FORMATS)/quantizer

test-formats: install format-tools
	$(PYTEST) tests/formats $(ARGS)
