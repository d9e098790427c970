PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q -c constraints.txt
PEERS := tests/integrations/requirements.txt
PEERS_ALONE := tests/integrations/requirements-no-deps.txt

.PHONY: demo test bench lint

demo: .venv/has-fastfm
	$(BIN)/python -m fastfm

test: .venv/has-tools
	$(BIN)/pytest -n 2 --dist worksteal

# glibc is told to keep freed memory. Otherwise page faults decide CPU times, and vary from call to call.
bench: .venv/has-tools
	mkdir -p build
	rm -f build/results.json
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=99000000000 \
		$(BIN)/pytest benchmarks -q --benchmark-quiet --results=build/results.json $(OPTIONS)
	$(BIN)/python -m benchmarks.report build/results.json

# mypy cannot follow kernels/ to fastfm.kernels, so it reads the tree as it installs.
lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/installed
	$(INSTALL) --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p fastfm

.venv/has-fastfm: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[triton,cpu]"
	touch $@

.venv/has-tools: .venv/has-fastfm $(PEERS) $(PEERS_ALONE)
	$(INSTALL) -e ".[dev]" -r $(PEERS)
	$(INSTALL) --no-deps -r $(PEERS_ALONE)
	touch $@
