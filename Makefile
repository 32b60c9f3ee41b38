PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo demo-sites demo-devices docs test lint soak
install: $(READY)

# PyPI's Linux torch is a CUDA build of several GB. To get the CPU one, give pip the PyTorch project's
# CPU index in PIP_EXTRA_INDEX_URL; both satisfy the lock.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/sottovoce simulate --aggregation secure

demo-sites: $(READY)
	$(BIN)/python -m sottovoce.demos.sites

# KEEP=1 leaves a populated hub running to look at.
demo-devices: $(READY)
	$(BIN)/python -m sottovoce.demos.devices $(if $(KEEP),--keep)

docs: $(READY)
	$(BIN)/mkdocs build

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	$(BIN)/python -m pytest -m soak
