site_name: keras-dist
site_dir: .nox/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/dist-common/src, packages/dist-facade/src]
          options: {show_source: false, show_root_toc_entry: false}
nav:
  - index.md
  - Start: [installing.md, tutorial.md, questions.md, guide.md]
  - Topics:
      - same-numbers.md
      - memory.md
      - clusters.md
      - engines.md
      - resuming.md
      - checkpoint-storage.md
      - diagnosing.md
      - performance.md
      - hardware.md
  - Look up: [reference.md, helpers.md, api.md, changelog.md]
  - Inside: [architecture.md, internals.md]
