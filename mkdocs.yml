site_name: phasejax
site_description: Reinforcement learning in a world that changes, in JAX
site_dir: build/site
use_directory_urls: false  # So that the site opens from a folder, with no server.
exclude_docs: /theme/*.py

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/share-or-specialise.md
      - tutorials/battery.md
      - tutorials/did-it-move.md
      - tutorials/is-it-safe.md
  - How-to:
      - Train and compare:
          - how-to/train.md
          - how-to/compare.md
          - how-to/random-and-hidden-phases.md
          - how-to/diagnose.md
          - how-to/sweep.md
          - how-to/reproduce.md
      - Bring your own:
          - how-to/own-environment.md
          - how-to/use-a-simulator.md
          - how-to/import-an-environment.md
          - how-to/script-an-opponent.md
          - how-to/own-policy.md
          - how-to/own-method.md
          - how-to/use-another-trainer.md
      - Scale up:
          - how-to/long-runs.md
          - how-to/gpu.md
          - how-to/cluster.md
      - Use the result:
          - how-to/deploy.md
          - how-to/share-results.md
          - how-to/draw-and-animate.md
      - Test for a shift:
          - how-to/test-your-logs.md
          - how-to/find-a-change.md
      - Stay safe:
          - how-to/certify-a-model.md
          - how-to/certify-goals-and-rules.md
          - how-to/certify-across-phases.md
          - how-to/certify-from-data.md
          - how-to/shield-an-environment.md
          - how-to/learn-a-shield.md
          - how-to/test-a-policy-for-safety.md
  - Concepts:
      - concepts/phases.md
      - concepts/architectures.md
      - concepts/recommendation.md
      - concepts/diagnostics.md
      - concepts/shift.md
      - concepts/games.md
      - concepts/certificates.md
      - concepts/shields.md
      - concepts/learned-shields.md
      - concepts/glossary.md
      - concepts/references.md
  - Results:
      - results/paper.md
      - results/adaptive.md
      - results/methods.md
      - results/battery.md
      - results/hidden.md
      - results/speed.md
      - results/simulators.md
      - results/certificates.md
      - results/shields.md
      - results/shift.md
  - Reference:
      - Overview: reference/index.md
      - reference/training.md
      - reference/architectures.md
      - reference/studies.md
      - reference/diagnostics.md
      - reference/own-environment.md
      - reference/environments.md
      - reference/certificates.md
      - reference/shields.md
      - reference/shift.md
      - reference/pictures.md
      - reference/stored-results.md
      - reference/command-line.md
  - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Web fonts would need the network.
  palette: {primary: blue grey, accent: indigo}
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.follow, toc.integrate]
extra_css: [theme/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As GitHub's anchors.

hooks: [docs/theme/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/theme/docstrings.py]
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
