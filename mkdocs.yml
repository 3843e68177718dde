site_name: quotorch
use_directory_urls: false # so that site/index.html works without a server
hooks: [docs/site.py]
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false # it would come from another site
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_", "!^extra_repr$"]
# docs/site.py makes index.md, changelog.md and contributing.md from the files at the top, and adds the reference.
nav:
  - Home: index.md
  - Train and search: [learner.md, training.md, searching.md, data.md, service.md, demos.md]
  - The library: [choosing.md, solving.md, gallery.md, own-manifold.md, models.md, hugging-face.md, quantization.md, compatibility.md, geometry.md, verification.md, losses.md]
  - Published methods: [two-stream.md, few-shot.md, graph-consistency.md]
  - Evidence: [results.md, benchmarks.md]
  - Changelog: changelog.md
  - Contributing: contributing.md
