site_name: tfp_bdl
site_description: Bayesian deep learning for Keras 3, on TensorFlow or JAX
site_dir: build/site
use_directory_urls: false # So that the site opens from disk.
strict: true
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.snippets: { base_path: !relative $config_dir, check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            extensions: [docs/fence_doctests.py]
            filters: public
            inherited_members: true
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Sampling: sample.md
  - Tables, with scikit-learn: sklearn.md
  - Concepts: concepts.md
  - Choosing a method: choosing.md
  - From a trained model: pretrained.md
  - Conventions: conventions.md
  - Targets and likelihoods: targets.md
  - Tutorials:
      - From a CSV file to a served model: tutorials/table.md
      - From a prediction to a decision: tutorials/decision.md
      - Bayesian optimisation: tutorials/optimization.md
      - Active learning: tutorials/active_learning.md
      - A forecast of counts: tutorials/forecast.md
      - A segmentation with void pixels: tutorials/segmentation.md
  - Methods:
      - Automatic settings: automatic.md
      - Cyclical SG-MCMC: sgmcmc.md
      - Mean-field layers: mean_field.md
      - SDE-BNN: sde.md
      - The SDE solver: solver.md
      - MCMC on tall data: mcmc.md
      - VSGD: vsgd.md
  - Using a posterior:
      - Predicting: posterior.md
      - Serving: serving.md
      - Conformal intervals and sets: conformal.md
      - When to abstain: abstaining.md
      - Diagnostics and plots: diagnostics.md
      - Saving and loading: store.md
  - At scale: scale.md
  - Backends and accelerators: accelerators.md
  - Recipes: recipes.md
  - Reference:
      - sample: reference/sample.md
      - Tables: reference/tables.md
      - Posteriors: reference/posterior.md
      - Likelihoods: reference/likelihoods.md
      - Store format: reference/store.md
      - Samplers: reference/samplers.md
      - Variational methods: reference/variational.md
      - SDEs: reference/sde.md
      - MCMC kernels: reference/mcmc.md
      - Platforms: reference/platforms.md
  - Limits: limits.md
  - Changelog: changelog.md
  - Measurements:
      - Benchmarks: benchmarks.md
      - The papers' claims: claims.md
      - The methods compared: comparison.md
      - Tables: measurements/tables.md
      - The samplers: measurements/samplers.md
      - Mean-field layers: measurements/mean_field.md
      - SDEs: measurements/sde.md
      - MCMC on tall data: measurements/mcmc.md
      - VSGD: measurements/vsgd.md
      - Trained models: measurements/pretrained.md
      - Serving: measurements/serving.md
      - Decisions: measurements/decisions.md
      - The diagnostics: measurements/diagnostics.md
      - At scale: measurements/scale.md
  - For contributors:
      - Development: development.md
      - Adding a method: extending.md
  - API:
      - tfp_bdl: api/index.md
      - sklearn: api/sklearn.md
      - optimizers: api/optimizers.md
      - schedules: api/schedules.md
      - callbacks: api/callbacks.md
      - likelihoods: api/likelihoods.md
      - priors: api/priors.md
      - layers: api/layers.md
      - initializers: api/initializers.md
      - mcmc: api/mcmc.md
      - sde: api/sde.md
      - distribute: api/distribute.md
      - metrics: api/metrics.md
      - diagnostics: api/diagnostics.md
      - plots: api/plots.md
