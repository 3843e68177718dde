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
  - Start: index.md
  - Solve a problem: [solving.md, semidefinite.md, batches.md, gallery.md, migrating.md]
  - Constrain a model: [models.md, choosing.md, hugging-face.md, compatibility.md, quantization.md]
  - Search better: [learner.md, pairs.md, training.md, data.md, searching.md, service.md, losses.md]
  - The geometry: [geometry.md]
  - Extending: [own-manifold.md, verification.md, contributing.md]
  - Appendix: [results.md, benchmarks.md, demos.md, two-stream.md, few-shot.md, graph-consistency.md, changelog.md]
