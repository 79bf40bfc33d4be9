site_name: jaxdev
site_description: Generalised linear models on JAX, for one fit or a million
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tidy_reference.py]
            filters: public
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Quick start: index.md
  - Guides:
      - Models: models.md
      - Fitting: fitting.md
      - Families: families.md
      - Several predictors: predictors.md
      - Batches, jit and derivatives: batches.md
      - Inference: inference.md
      - Bootstrap: bootstrap.md
      - Any likelihood: mle.md
      - LASSO: lasso.md
      - Selection: selection.md
      - Psychometric functions: psychometric.md
      - Studies: studies.md
      - Plots: plots.md
      - scikit-learn: scikit-learn.md
      - Notebooks and saving: notebooks.md
  - Look-up:
      - Statistical conventions: conventions.md
      - Coming from R: from-r.md
      - Coming from statsmodels: from-statsmodels.md
      - Reference: reference.md
      - Performance: performance.md
      - Development: development.md
