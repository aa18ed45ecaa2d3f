site_name: sb3_caif
site_description: Show an agent a picture in place of a reward
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options:
              warn_unknown_params: false
              warnings: false
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - installation.md
  - tutorial.md
  - How-to:
      - goals.md
      - environments.md
      - robots.md
      - recordings.md
      - inspecting.md
      - saving.md
      - zoo.md
      - world-models.md
      - pixel-ai.md
  - Reference:
      - keywords.md
      - api.md
  - method.md
  - results.md
