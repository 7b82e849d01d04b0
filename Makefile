PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 2

# Neither backend frees what XLA has compiled, so one long run of tests would fill the memory. A run
# is split into parts, each with a new process. A part is some folders of tests/, joined by a plus,
# and what no part names is a part too. List the longest first.
PARTS := sde+mcmc posterior optimizers+diagnostics inference callbacks+backend
SLOW_PARTS := examples+test_docs releases+distribute
OLDEST_PARTS := callbacks+distribute optimizers+releases backend+posterior
JAX_PARTS := sde posterior layers callbacks+releases inference+backend
patterns_of = $(patsubst %,tests/%%,$(subst +, ,$(1)))
# The arguments are the command, the tests and the parts.
in_parts = $(MAKE) -s -k -j$(JOBS) $(if $(filter output-sync,$(.FEATURES)),-O) RUN="$(1)" \
	TESTS="$(2)" NAMED="$(3)" part-rest $(addprefix part-of-,$(3))

ALL := $(sort $(dir $(wildcard tests/*/test_*.py))) $(wildcard tests/test_*.py) tfp_bdl

# The samplers' exact answers, the frozen release, the API and the layout, and each room's cheapest.
QUICK := tests/releases tests/optimizers/test_exact_posteriors.py tests/callbacks/test_plan.py \
	tests/rules tests/model tests/mcmc/test_same_path.py tests/layers/test_kl.py \
	tests/initializers tests/sde/test_brownian.py tests/diagnostics/test_statistics.py \
	$(addprefix tests/posterior/test_,posterior.py prediction.py) \
	$(addprefix tests/test_,docstrings.py layout.py likelihoods.py metrics.py noise.py priors.py \
		public_api.py)

# The tests that lean on Keras, for the oldest versions that setup.cfg admits.
OLDEST := tensorflow==2.20.* keras==3.13.*
ON_OLDEST := tests/backend tests/callbacks tests/distribute/test_mirrored.py tests/model \
	tests/releases/test_files.py tests/inference/test_repeated_runs.py \
	$(addprefix tests/layers/test_,convert.py elbo_refusals.py kl.py mean_field.py own_losses.py \
		sde_in_keras.py slopes.py wrapper.py) \
	$(addprefix tests/optimizers/test_,num_data.py sampler.py short_batches.py) \
	$(addprefix tests/posterior/test_,from_model.py groups.py inner_dropout.py models.py \
		preprocessors.py store.py store_models.py \
		as_model.py::test_every_source_is_served_and_saved) \
	$(addprefix tests/test_,data.py likelihoods.py padding.py sample_weights.py warning.py)

WITHOUT_TENSORFLOW := 'keras<4' jax scipy filelock psutil narwhals fsspec
# The exact answers, saving and resuming, on two CPU devices and with no TensorFlow installed.
ON_JAX := tests/model/test_apply.py tests/tables/test_estimators.py \
	tests/backend/test_jax.py tests/examples/test_check_device.py \
	$(addprefix tests/distribute/test_,jax_fit.py processes.py) \
	$(addprefix tests/inference/test_,datasets.py groups.py) \
	tests/decisions/test_saved_and_served.py \
	tests/posterior/test_on_a_device.py $(addprefix tests/examples/test_,recipes.py recipe_arrays.py) \
	$(addprefix tests/backend/test_,convolutions.py linear_algebra.py) \
	$(addprefix tests/sde/test_,solve.py noise.py gradients.py noise_gradients.py kl.py on_jax.py) \
	$(addprefix tests/layers/test_sde_,exact.py in_keras.py random_steps.py) \
	tests/releases/test_files.py tests/initializers/test_exact.py tests/layers/test_mean_field.py \
	$(addprefix tests/optimizers/test_,exact_posteriors.py automatic.py sampler.py sgfs.py vsgd.py) \
	$(addprefix tests/callbacks/test_,collector.py conflicts.py resume.py swag.py) \
	$(addprefix tests/inference/test_,exact.py laplace.py) tests/optimizers/test_short_batches.py \
	$(addprefix tests/posterior/test_,as_model.py prediction.py store.py) \
	tests/backend/test_interrupts.py tests/callbacks/test_batch_norm.py tests/inference/test_units.py \
	tests/inference/test_units_structure.py tests/test_normal_mixture.py \
	$(addprefix tests/layers/test_,elbo_refusals.py slopes.py) tests/optimizers/test_num_data.py \
	$(addprefix tests/posterior/test_,own_noise.py preprocessors.py) tests/test_same_run.py \
	$(addprefix tests/test_,data.py families.py large_counts.py likelihoods.py noise.py priors.py)

.PHONY: test test-slow part-rest quick test-oldest test-jax lint docs api figures demo

test: .venv/with-dev
	@+$(call in_parts,$(BIN)/python -m pytest -q -m 'not slow',$(ALL),$(PARTS))

test-slow: .venv/with-dev
	@+$(call in_parts,$(BIN)/python -m pytest -q -m slow,$(ALL),$(SLOW_PARTS))

quick: .venv/with-dev
	@+$(call in_parts,$(BIN)/python -m pytest -q,$(QUICK),releases)

test-oldest: .venv-oldest/ready
	@+$(call in_parts,.venv-oldest/bin/python -m pytest -q,$(ON_OLDEST),$(OLDEST_PARTS))

test-jax: .venv-jax/ready
	@+$(call in_parts,KERAS_BACKEND=jax .venv-jax/bin/python -m pytest -q,$(ON_JAX),$(JAX_PARTS))

part-of-%:
	$(RUN) $(filter $(call patterns_of,$*),$(TESTS))

part-rest:
	$(RUN) $(filter-out $(call patterns_of,$(NAMED)),$(TESTS))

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
	.venv-jax/bin/python -m pip install -q $(WITHOUT_TENSORFLOW) pytest pytest-xdist hypothesis pandas \
		scikit-learn pillow
	.venv-jax/bin/python -m pip install -q --no-deps -e .
	touch $@
