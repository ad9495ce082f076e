PYTHON ?= python3
PORT ?= 8000
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test quick check lock benchmark redis tools

demo: .venv/with-train
	$(BIN)/clickscore demo --port $(PORT)

test: check redis
	$(BIN)/pytest -n 2

quick: .venv/with-dev
	$(BIN)/pytest -n 2 tests/unit

check: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/with-dev redis
	$(BIN)/python -m load_tests.benchmark $(PARTS)

lock:
	PYTHON=$(PYTHON) scripts/lock.sh

redis:
	@scripts/get-redis.sh .tools

# Optional: without them the tests of S3, Prometheus, nginx, Compose, Kustomize and k6 are skipped.
tools:
	@scripts/get-tools.sh .tools

.venv/with-%: pyproject.toml requirements.lock
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) $$(grep '^torch==' requirements.lock)
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --constraint requirements.lock --editable '.[$*]'
	touch $@
