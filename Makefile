PYTHON ?= python3
EXTRAS ?= dev,dask
CONFIG ?= paper
BIN := .venv/bin
STAMP := .venv/installed-$(EXTRAS)

option = $(if $($(2)),--$(1) "$($(2))")
VOC2006_SOURCE = $(call option,voc,VOC2006) $(call option,mirror,MIRROR)

.PHONY: install demo test lint tables table2 context-table ablation few-shot fields bench figures

install: $(STAMP)

$(STAMP): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/python -m scripts.demo

test: install
	$(BIN)/pytest --numprocesses auto --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tables: install
	$(BIN)/python -m scripts.experiments.tables $(VOC2006_SOURCE)

table2: install
	$(BIN)/python -m scripts.experiments.table2 --config "$(CONFIG)" $(VOC2006_SOURCE)

context-table: install
	$(BIN)/python -m scripts.experiments.context_table $(VOC2006_SOURCE)

ablation: install
	$(BIN)/python -m scripts.experiments.ablation $(call option,voc,VOC2007) $(call option,seeds,SEEDS)

few-shot: install
	$(BIN)/python -m scripts.experiments.few_shot $(call option,voc,VOC2007)

fields: install
	$(BIN)/python -m scripts.experiments.fields $(call option,sets,FIELDS) $(call option,split,SPLIT)

bench: install
	$(BIN)/python -m scripts.bench $(PARTS) $(call option,voc,VOC2007) $(call option,ess,ESS) \
		$(call option,iess,IESS) $(call option,examples,ESS_EXAMPLES) $(call option,surf-python,SURF_PYTHON)

figures: install
	$(BIN)/python -m scripts.figures
