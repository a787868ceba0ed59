# scripts/docs builds the site. Paths in `nav` start at the repository's root: see scripts/docs_hooks.py.
site_name: cuembed
site_description: Embedding lookups, their gradients and fused optimizers, for NVIDIA GPUs and the CPU
site_dir: build/site
strict: true
# With plain .html addresses, the site can also be read from a folder. Only its search needs a server.
use_directory_urls: false
hooks: [scripts/docs_hooks.py]
watch: [python, examples, benchmarks/README.md, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # Headings get the anchors that GitHub gives them, so one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The sources are parsed and never imported, so the site needs no build and no framework.
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              # An entry may describe several parameters, and a base class those of its subclasses.
              warn_unknown_params: false
              warn_missing_types: false
            # Only the frameworks call the others.
            filters: ["!^_", "!^(extra_repr|qconfig|setup|tree_.*)$"]
            heading_level: 2
            show_root_heading: false
            show_root_toc_entry: false
            show_source: false
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            show_symbol_type_heading: true
            show_symbol_type_toc: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_overloads: false
            docstring_section_style: list
            line_length: 100

nav:
  - Home: README.md
  - Guides:
      - Contents: docs/index.md
      - docs/install.md
      - docs/guides/pytorch.md
      - docs/guides/recommender.md
      - docs/guides/serving.md
      - docs/guides/scaling.md
      - docs/guides/cpp.md
      - docs/torchrec.md
      - docs/migrating.md
  - Reference:
      - Python:
          - docs/python.md
          - docs/training.md
          - docs/batches.md
          - docs/dynamic.md
          - docs/checkpoints.md
          - docs/group_index.md
          - docs/jagged.md
          - docs/gemv.md
      - Frameworks:
          - docs/pytorch.md
          - docs/collections.md
          - docs/convert.md
          - docs/trainers.md
          - docs/jax.md
      - Large tables:
          - docs/cached.md
          - docs/sharding.md
      - Serving:
          - docs/quantized.md
          - docs/top_k.md
          - docs/onnx.md
      - C++:
          - docs/cpp.md
          - docs/vec.md
  - Python API:
      - docs/reference/cuembed.md
      - docs/reference/optim.md
      - docs/reference/init.md
      - docs/reference/torch.md
      - docs/reference/torch_optim.md
      - docs/reference/jax.md
      - docs/reference/jax_optim.md
      - docs/reference/jax_flax.md
  - Project:
      - docs/guarantees.md
      - docs/performance.md
      - benchmarks/README.md
      - CHANGELOG.md
      - docs/architecture.md
      - CONTRIBUTING.md
