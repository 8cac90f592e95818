site_name: jaxopt_pd
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - index.md
  - movielens.md
  - Guides:
      - optimizers.md
      - sparse.md
      - training.md
      - streaming.md
      - store.md
      - serving.md
      - show-click.md
      - privacy.md
      - devices.md
      - libraries.md
      - porting.md
      - pitfalls.md
  - Reference:
      - api.md
      - cpu.md
      - benchmarks.md
      - compatibility.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
