PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q -c constraints.txt
PEERS := tests/integrations/requirements.txt
PEERS_ALONE := tests/integrations/requirements-no-deps.txt

.PHONY: demo test lint

demo: .venv/has-fastfm
	$(BIN)/python -m fastfm

test: .venv/has-tools
	$(BIN)/pytest -n 2 --dist worksteal

# mypy cannot follow kernels/ to fastfm.kernels, so it reads the tree as it installs.
lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/installed
	$(INSTALL) --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p fastfm

.venv/has-fastfm: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[triton]"
	touch $@

.venv/has-tools: .venv/has-fastfm $(PEERS) $(PEERS_ALONE)
	$(INSTALL) -e ".[dev]" -r $(PEERS)
	$(INSTALL) --no-deps -r $(PEERS_ALONE)
	touch $@
