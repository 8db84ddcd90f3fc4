.PHONY: test-install test-pins

test-pins: install
	$(BIN)/pytest tests/install/test_pins.py $(ARGS)

# Installs the committed tree twice, each time in a new environment outside the checkout.
test-install: install
	$(BIN)/pytest tests/install/test_install.py $(ARGS)
