# The manual as a site: `mkdocs serve` shows it, and `mkdocs build --strict` writes it to site/.
site_name: fewshot_gp
site_description: Bayesian few-shot image classification with Gaussian processes, on PyTorch Lightning.
use_directory_urls: false # The pages then also work when they are opened as files.

theme:
  name: readthedocs # It comes with MkDocs, and brings its own fonts.
  highlightjs: false # That would need the network. Pygments colours the code during the build instead.
  navigation_depth: 3
extra_css: [pygments.css, site.css] # docs/hooks.py writes the first.

nav:
  - Home: index.md
  - For practitioners:
      - Tutorial: tutorial-photos.md
      - Labelling images: labelling.md
      - Training and predicting on your images: own-images.md
      - Reading a prediction: uncertainty.md
      - Explaining a prediction: explaining.md
      - Using it from Python: python.md
      - Improving a model: improving.md
      - Serving a model: serving.md
      - Deploying a model: deploying.md
      - Predicting millions of images: millions.md
  - Other questions:
      - Finding defects: defects.md
      - Counting the classes: counting.md
      - Several labels an image: several-labels.md
  - For researchers:
      - Tutorial: tutorial-research.md
      - Training: training.md
      - Lightning components: lightning.md
      - Metrics and reports: reports.md
      - GPUs and clusters: clusters.md
      - Data and encoders: data.md
      - The GP ensemble: gp-ensemble.md
      - CDKT: cdkt.md
      - Baselines: baselines.md
      - Results: results.md
      - The papers' tables: papers.md
      - Extending: extending.md
  - API reference:
      - Classifiers: api.md
      - Modules and data modules: api-lightning.md
      - Metrics: api-evaluation.md
      - Plugins: api-plugins.md
  - Project:
      - Contributing: contributing.md
      - Changelog: repository/CHANGELOG.md # docs/hooks.py adds it.

exclude_docs: |
  /hooks.py
  __pycache__/

hooks: [docs/hooks.py]
watch: [fewshot_gp, README.md, CHANGELOG.md]

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a code host gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # A docstring's "Returns:" is one piece of prose, which may hold a colon.
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            inherited_members: true # Only from this package, since no other is loaded.
            show_if_no_docstring: false # This leaves out Lightning's hooks.
            members_order: source
            merge_init_into_class: true
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
