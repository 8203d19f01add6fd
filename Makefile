# Every target sets up what it needs.
#   LIGHT=1                  leave out vLLM and Triton; remembered until LIGHT=0
#   PYTHON=/path/to/python   use that environment instead of .venv, keeping its torch, vLLM and AITER
#   JOBS=1                   run the chapters one at a time, and not as many as cores and memory allow
#   CHAPTERS="02 06"         run only those; the others keep their last results, or have none
# PYTHON and JOBS count only on the command line: other tools export them, and mean something else.
given = $(if $(filter command line,$(origin $1)),$($1))
OWN := $(call given,PYTHON)
RUN := $(or $(OWN),.venv/bin/python)
PORT ?= 8000

.PHONY: book test lab serve lint check-site verify-hardware setup

book: setup
	"$(RUN)" scripts/build_book.py $(addprefix --jobs=,$(call given,JOBS)) $(CHAPTERS)

test: setup
	@echo "All the tests take about 35 minutes on two cores, or 20 with ARGS='-n 2 --dist loadfile'."
	"$(RUN)" -m pytest $(ARGS)

lab: setup
	JUPYTER_PREFER_ENV_PATH=1 "$(RUN)" -m jupyterlab --ip=127.0.0.1 --ServerApp.root_dir=. \
		--LabApp.default_url=/lab/tree/book/contents.md --LabApp.app_settings_dir="$(CURDIR)/scripts/lab_settings" \
		--LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate $(ARGS)

serve: book
	"$(RUN)" -m http.server --bind 127.0.0.1 --directory _build/html $(PORT)

lint: setup
	"$(RUN)" -m ruff check .
	"$(RUN)" -m ruff format --check .
	"$(RUN)" -m mypy
	"$(RUN)" -c "from importlinter.cli import lint_imports_command as run; run()"

check-site: book
	"$(RUN)" -m pytest -m browser tests/site $(ARGS)

verify-hardware: setup
	"$(RUN)" scripts/verify_hardware.py

setup:
	@"$(or $(OWN),python3)" scripts/set_up.py $(if $(OWN),--into) --light="$(LIGHT)"
