PYTHON ?= python3
BIN := .venv/bin

# Tests and benchmarks start Shoal hundreds of times, which needs its bytecode.
unexport PYTHONDONTWRITEBYTECODE

# The strict editable install links each source file, so it is redone when the list changes.
SOURCES := $(shell find api engine jobs migrations sql storage -name '*.py' -o -name '*.sql' -o -name '*.html' | sort)
STAMP := build/installed-$(firstword $(shell echo $(SOURCES) | cat - pyproject.toml | cksum))

.PHONY: demo test check benchmark reference postgres clean

demo: $(STAMP)-demo
	$(BIN)/shoal demo

test: check postgres
	SHOAL_TEST_ALL=$(ALL) $(BIN)/pytest --numprocesses 2 --dist worksteal

check: $(STAMP)-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2 -p shoal
	$(BIN)/lint-imports --no-logo

benchmark: $(STAMP)-benchmark postgres
	$(BIN)/python -m benchmarks $(ONLY)

reference: $(STAMP)-test
	$(BIN)/python -m tests.reference

postgres:
	@sh tests/ensure-postgres.sh

clean:
	rm -rf .venv build *.egg-info demo.db demo.html

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The tests import few of the files that their libraries have.
$(STAMP)-test: LAZILY := --no-compile

$(STAMP)-%: $(BIN)/pip
	$(BIN)/pip install --quiet $(LAZILY) -e '.[$*]' --config-settings editable_mode=strict
	rm -f $(filter-out $(STAMP)-%,$(wildcard build/installed-*))
	touch $@
