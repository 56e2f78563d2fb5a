# The commands that people type. CMake does the building.

PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
PYTHON ?= python3
VENV := build/venv
C_FILES = $(shell find src tests bench -name '*.[ch]')

# $(call compile,FOLDER,CMAKE FLAGS,TARGET)
define compile
	@cmake -S . -B $(1) $(2) $(CMAKE_FLAGS) --log-level=WARNING > /dev/null
	@MAKEFLAGS=--no-print-directory cmake --build $(1) --parallel $(JOBS) --target $(3)
endef

.PHONY: all run demo test test-unit test-e2e test-sanitizers test-agents lint format bench-tools \
	test-tools install clean

all:
	@scripts/install-packages build
	$(call compile,build,,qwarm)

run: all
	build/qwarm serve $(if $(MODEL),"$(MODEL)") $(ARGS)

demo: all
	@scripts/install-packages python
	@PYTHONPATH=tests $(PYTHON) scripts/demo.py

test: test-unit test-e2e

test-tools:
	@scripts/install-packages build python test
	$(call compile,build,-DQWARM_TESTS=ON,all)

bench-tools: test-tools $(VENV)/ready

test-unit: test-tools
	cd build && ctest --parallel $(JOBS) --output-on-failure

test-e2e: test-tools $(VENV)/ready
	$(VENV)/bin/pytest

# The real Claude Code and Codex, from their makers' packages: a download of 330 MB.
test-agents: all $(VENV)/ready
	$(VENV)/bin/pip install --quiet -r tests/agents/requirements.txt
	$(VENV)/bin/pytest tests/agents

test-sanitizers: $(VENV)/ready
	@scripts/install-packages build test
	$(call compile,build/asan,-DQWARM_TESTS=ON -DQWARM_SANITIZE=address$(COMMA)undefined,all)
	cd build/asan && ctest --parallel $(JOBS) --output-on-failure
	QWARM_BINARY=$(CURDIR)/build/asan/qwarm $(VENV)/bin/pytest -m 'not heavy'
	$(call compile,build/tsan,-DQWARM_TESTS=ON -DQWARM_SANITIZE=thread,all)
	cd build/tsan && ctest --parallel $(JOBS) --output-on-failure -R 'model|resume|eviction'
	QWARM_BINARY=$(CURDIR)/build/tsan/qwarm $(VENV)/bin/pytest -m threads
COMMA := ,

lint: test-tools $(VENV)/ready
	@scripts/install-packages lint
	clang-format --dry-run --Werror $(C_FILES)
	echo $(filter %.c,$(C_FILES)) | xargs -n 8 -P $(JOBS) clang-tidy -p build --quiet 2> /dev/null
	scripts/check-layers
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: $(VENV)/ready
	@scripts/install-packages lint
	clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format

$(VENV)/ready: tests/requirements.txt
	@scripts/install-packages python
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r $<
	@touch $@

install: all
	cmake --install build --prefix "$(DESTDIR)$(PREFIX)"

clean:
	rm -rf build
