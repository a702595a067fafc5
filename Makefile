PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench

demo: $(READY)
	$(BIN)/moefuse demo

test: $(READY)
	$(BIN)/moefuse install-torchair
	$(BIN)/pytest -q

# mypy cannot follow the folders' mapping onto one package, so it reads an installed copy.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/installed .
	MYPYPATH=build/installed:benchmarks $(BIN)/mypy build/installed/moefuse benchmarks samples

bench: $(READY)
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/moefuse install-torchair
	$(BIN)/python benchmarks/in_torch_graphs.py
	$(BIN)/python benchmarks/in_mindspore.py
	$(BIN)/python benchmarks/on_simulator.py
	$(BIN)/python benchmarks/real_model.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
