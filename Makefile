PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 2
# A file stays in one process, since its tests share fitted models.
PYTEST := -m pytest -q -n $(JOBS) --dist loadfile

# TensorFlow never frees what XLA has compiled, so a long run of tests would fill the memory. These
# parts of tests/, longest first, each get a new process, as does the rest. A plus joins folders.
PARTS := sde+mcmc posterior optimizers+diagnostics inference+backend callbacks+releases
SLOW_PARTS := examples+test_docs.py
# The arguments are the tests' marker and the parts.
in_parts = $(MAKE) -s -k -j$(JOBS) $(if $(filter output-sync,$(.FEATURES)),-O) MARKER='$(1)' \
	NAMED='$(subst +, ,$(2))' part-rest $(addprefix part-of-,$(2))

# The samplers' exact answers, the frozen release, the API and the layout, and each room's cheapest.
QUICK := tests/releases tests/optimizers/test_exact_posteriors.py tests/callbacks/test_plan.py \
	tests/rules tests/model tests/mcmc/test_same_path.py tests/layers/test_kl.py \
	tests/initializers tests/sde/test_brownian.py tests/diagnostics/test_statistics.py \
	$(addprefix tests/posterior/test_,posterior.py prediction.py) \
	$(addprefix tests/test_,docstrings.py layout.py likelihoods.py metrics.py noise.py priors.py \
		public_api.py)

# The tests that lean on Keras, for the oldest versions that setup.cfg admits.
OLDEST := tensorflow==2.20.* keras==3.13.*
ON_OLDEST := tests/backend tests/callbacks tests/distribute/test_mirrored.py \
	tests/distribute/test_workers.py tests/model tests/releases/test_files.py \
	$(addprefix tests/layers/test_,convert.py kl.py mean_field.py sde_in_keras.py) \
	$(addprefix tests/optimizers/test_,sampler.py vsgd_in_keras.py) \
	$(addprefix tests/posterior/test_,from_model.py models.py store.py store_models.py) \
	$(addprefix tests/posterior/test_,as_model.py groups.py) tests/inference/test_laplace.py \
	tests/layers/test_own_losses.py tests/optimizers/test_short_batches.py \
	tests/layers/test_wrapper.py tests/posterior/test_inner_dropout.py \
	$(addprefix tests/layers/test_,elbo_refusals.py slopes.py) tests/optimizers/test_num_data.py \
	tests/posterior/test_preprocessors.py tests/inference/test_repeated_runs.py \
	$(addprefix tests/test_,data.py likelihoods.py padding.py sample_weights.py warning.py)

WITHOUT_TENSORFLOW := 'keras<4' jax scipy filelock psutil fsspec
# The exact answers, saving and resuming, on two CPU devices and with no TensorFlow installed.
ON_JAX := tests/model/test_apply.py \
	tests/backend/test_jax.py tests/examples/test_check_device.py \
	tests/releases/test_files.py tests/initializers/test_exact.py tests/layers/test_mean_field.py \
	$(addprefix tests/optimizers/test_,exact_posteriors.py automatic.py sampler.py vsgd.py) \
	$(addprefix tests/callbacks/test_,collector.py conflicts.py resume.py swag.py) \
	$(addprefix tests/inference/test_,exact.py laplace.py) tests/optimizers/test_short_batches.py \
	$(addprefix tests/posterior/test_,as_model.py prediction.py store.py) \
	tests/backend/test_interrupts.py tests/callbacks/test_batch_norm.py tests/inference/test_units.py \
	tests/inference/test_units_structure.py \
	$(addprefix tests/layers/test_,elbo_refusals.py slopes.py) tests/optimizers/test_num_data.py \
	$(addprefix tests/posterior/test_,own_noise.py preprocessors.py) tests/test_same_run.py \
	$(addprefix tests/test_,data.py families.py large_counts.py likelihoods.py noise.py priors.py)

.PHONY: test test-slow part-rest quick test-oldest test-jax lint docs api figures demo

test: .venv/with-dev
	@+$(call in_parts,not slow,$(PARTS))

test-slow: .venv/with-dev
	@+$(call in_parts,slow,$(SLOW_PARTS))

part-of-%:
	$(BIN)/python -m pytest -q -m '$(MARKER)' $(addprefix tests/,$(subst +, ,$*))

part-rest:
	$(BIN)/python -m pytest -q -m '$(MARKER)' $(addprefix --ignore=tests/,$(NAMED))

quick: .venv/with-dev
	$(BIN)/python $(PYTEST) -m 'not slow' $(QUICK)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) $(ON_OLDEST)

test-jax: .venv-jax/ready
	KERAS_BACKEND=jax .venv-jax/bin/python $(PYTEST) $(ON_JAX)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/with-dev
	NO_MKDOCS_2_WARNING=1 PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

api: .venv/with-dev
	$(BIN)/python -m tests.test_public_api

figures: .venv/with-dev
	$(BIN)/python -m tests.test_docs

demo: .venv/with-examples
	$(BIN)/python -m examples.demo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-examples: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[examples]'
	touch $@

.venv/with-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[plots,diagnostics,examples,docs,dev]'
	touch $@ .venv/with-examples

.venv-oldest/ready: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -q -e '.[test,jax]' $(foreach pin,$(OLDEST),'$(pin)')
	touch $@

.venv-jax/ready: setup.cfg
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python -m pip install -q $(WITHOUT_TENSORFLOW) pytest pytest-xdist hypothesis pandas
	.venv-jax/bin/python -m pip install -q --no-deps -e .
	touch $@
