.PHONY: test-clients

# Pins of its own: the clients do not all accept those of the main environment.
.venv-clients/installed: pyproject.toml tests/clients/requirements.txt tests/clients/constraints.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --no-compile -c tests/clients/constraints.txt -e . -r tests/clients/requirements.txt
	touch $@

test-clients: .venv-clients/installed format-tools
	.venv-clients/bin/pytest tests/clients $(ARGS)
