site_name: mrhmm-geo
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
watch: [mrhmm_geo, README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: material
  font: false  # the site loads no external fonts or scripts
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:RuntimeDocstrings"]
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # the signature has **options, the docstring each option
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Overview: README.md
  - tutorial.md
  - Input: [imagery.md, nodata.md, object-storage.md, xarray.md, ecosystem.md, labels.md]
  - Mapping: [training.md, fine-tuning.md, active-learning.md, classification.md, renewal.md, radiometry.md]
  - Results: [accuracy.md, analysis.md, outputs.md]
  - Production: [clusters.md, jobs.md, report.md, deployment.md]
  - Reference: [reference.md, api.md, formats.md, model.md, benchmarks.md, CHANGELOG.md]
  - Development: [architecture.md, CONTRIBUTING.md]
