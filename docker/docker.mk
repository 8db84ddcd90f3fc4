COMPOSE ?= docker compose

.PHONY: lint-docker test-image

.venv-docker/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet kubernetes-validate==1.37.0
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) dockerfile-utils@0.16.3
	touch $@

lint-docker: .venv-docker/installed
	.venv-docker/node_modules/.bin/dockerfile-utils lint docker/Dockerfile
	$(COMPOSE) -f docker/compose.yaml --profile cuda config --quiet
	.venv-docker/bin/kubernetes-validate --strict docker/kubernetes.yaml

# It needs root and bubblewrap, and no Docker engine.
test-image: install
	$(BIN)/pytest tests/docker/rehearsal.py $(ARGS)
