PYTHON ?= python3
# One set of environments for each Python, so that PYTHON=... always takes effect.
ENVS := .cache/python-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
NODE_BIN := $(CURDIR)/.cache/node/node_modules/.bin
MODEL := $(CURDIR)/.cache/test-model.gguf
WINDOWS := $(CURDIR)/.cache/windows
OLD_GIT := $(CURDIR)/.cache/old-git/bin
FUZZ_SECONDS ?= 600
export HYPOTHESIS_STORAGE_DIRECTORY := .cache/hypothesis

.PHONY: test lint test-integration test-windows bench fuzz dist clean

test: $(ENVS)/test/ready
	$(ENVS)/test/bin/python -m pytest tests -n auto --ignore tests/integration --ignore tests/windows $(ARGS)

lint: $(ENVS)/lint/ready
	$(ENVS)/lint/bin/ruff check .
	$(ENVS)/lint/bin/ruff format --check .
	$(ENVS)/lint/bin/mypy --strict --cache-dir .cache/mypy memfs_search.py
	$(ENVS)/lint/bin/radon cc --json memfs_search.py | $(PYTHON) tests/check_complexity.py

test-integration: $(ENVS)/integration/ready .cache/node/ready $(MODEL) $(OLD_GIT)/git
	PATH="$(NODE_BIN):$$PATH" TEST_MODEL="$(MODEL)" OLD_GIT="$(OLD_GIT)" \
	  $(ENVS)/integration/bin/python -m pytest tests/integration $(ARGS)

# Through pipes, since Windows programs cannot use every kind of stream that make may have. A randomly placed heap can
# take an address that Wine needs, hence setarch.
test-windows: SHELL := bash
test-windows: $(WINDOWS)/ready
	cp tests/windows/wine_gaps.py $(WINDOWS)/python/Lib/site-packages
	echo "import wine_gaps" >$(WINDOWS)/python/Lib/site-packages/wine_gaps.pth
	set -o pipefail; : | WINEPREFIX="$(WINDOWS)/prefix" WINEDEBUG=-all LC_ALL=C.UTF-8 \
	  WINEPATH="Z:$(WINDOWS)/python/Library/bin;Z:$(WINDOWS)/git/bin;Z:$(WINDOWS)/node" \
	  setarch -R wine "$(WINDOWS)/python/python.exe" -m pytest tests --ignore tests/integration $(ARGS) 2>&1 | cat

bench: $(ENVS)/test/ready
	PATH="$$PATH:$(NODE_BIN)" PYTHONPATH=.:tests $(ENVS)/test/bin/python tests/bench/speed.py $(ARGS)

fuzz: $(ENVS)/fuzz/ready
	for target in frontmatter passages query exact removals request; do \
	  PYTHONPATH=. $(ENVS)/fuzz/bin/python tests/fuzz.py $$target \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=5 -artifact_prefix=.cache/ || exit 1; \
	done

dist:
	PYTHONPATH=. $(PYTHON) -B tests/build_dist.py dist/memfs-search

clean:
	rm -rf .cache dist

$(ENVS)/test/ready: tests/requirements.txt
$(ENVS)/lint/ready: tests/requirements-lint.txt
$(ENVS)/fuzz/ready: tests/requirements-fuzz.txt
$(ENVS)/integration/ready: tests/integration/requirements.txt tests/requirements.txt
$(ENVS)/%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(addprefix -r ,$^)
	touch $@

$(WINDOWS)/ready: tests/windows/set_up.sh tests/requirements.txt
	$< $(@D)
	touch $@

$(OLD_GIT)/git:
	micromamba create --quiet --yes --prefix $(dir $(OLD_GIT)) -c conda-forge git=2.25.0

.cache/node/ready: tests/integration/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --engine-strict --no-audit --no-fund --loglevel=error
	touch $@

$(MODEL): tests/integration/make_test_model.py | $(ENVS)/integration/ready
	$(ENVS)/integration/bin/python $< $@
