.PHONY: test-cluster

.venv-cluster/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cluster
	.venv-cluster/bin/pip install -c constraints.txt -e '.[ray]' httpx openai pytest
	touch $@

# Ray listens on every interface, so it gets a network with nothing but loopback. Its processes end with their namespace.
ISOLATED := unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c 'ip link set lo up && "$$@"' sh

test-cluster: .venv-cluster/installed
	$(ISOLATED) .venv-cluster/bin/pytest tests/server/cluster $(ARGS)
