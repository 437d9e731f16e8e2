PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
# The tests run thousands of jobs that each sync files, so they use a memory file system if it has 4 GB free.
TEST_TMPDIR ?= $(shell df -Pk /dev/shm 2> /dev/null | awk 'NR == 2 && $$4 > 4000000 { print "/dev/shm" }')

.PHONY: demo test test-kafka lint services bench lock

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.group-test
	TMPDIR=$(or $(TEST_TMPDIR),$(TMPDIR)) POLARS_MAX_THREADS=1 \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(PYTEST_OPTIONS)

# Starts real brokers, so it needs Java and Maven.
test-kafka: $(VENV)/.group-test
	TIDEGATE_REQUIRE_SERVICES=1 $(BIN)/pytest tests/kafka $(PYTEST_OPTIONS)

lint: $(VENV)/.group-lint $(VENV)/.group-test services
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict src

# The large packages that the tests of S3, Ray and the dashboard need. Without them, those tests are skipped.
services: $(VENV)/.group-services

bench: $(VENV)/.group-test $(VENV)/.group-tools services
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/peers/install
	$(BIN)/python benchmarks/all.py

lock: $(VENV)/.group-tools
	$(BIN)/uv pip compile --quiet --universal --upgrade --no-header --no-annotate --python-version 3.14 pyproject.toml \
		--all-extras --group test --group lint --group services --group tools > requirements.lock.new
	mv requirements.lock.new requirements.lock

$(VENV)/.installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Tidegate needs Python 3.14 or later. Try: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(INSTALL) --group $*
	@touch $@
