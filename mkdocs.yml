site_name: likewise
site_description: Likelihood inference where the likelihood is hard.

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Quick start: index.md
  - Choosing a method: choosing.md
  - Every model:
      - Data: data.md
      - Formulas: formulas.md
      - Tests and intervals: inference.md
      - Comparing models: comparing.md
      - Small samples: small-samples.md
      - Many cores and large data: scaling.md
  - Kinds of model:
      - Regression: regression.md
      - Mixed models: mixed.md
      - Survival and frailty: survival.md
      - Your own models: own-models.md
      - Spatial fields: fields.md
      - Space and time: space-time.md
      - Composite likelihood: composite.md
      - Surveys: surveys.md
      - Empirical likelihood: empirical.md
      - Simulators: abc.md
  - Applications:
      - Movement curves: curves.md
      - Microscopy: microscopy.md
      - Extremes: extremes.md
      - Longitudinal data: longitudinal.md
      - Twins and families: relatives.md
      - Recombination: recombination.md
  - Reference:
      - Python: api.md
      - Command line: commands.md
      - Saved files: saved-files.md
      - Methods and validation: methods.md
      - Speed: speed.md
      - Limits: limits.md
      - Contributing: contributing.md

exclude_docs: "*.py"
extra_css: [tables.css]
hooks: [docs/commands.py]

validation:
  omitted_files: warn
  links: {anchors: warn, unrecognized_links: warn}

markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {docstring_style: numpy, show_source: false, show_root_heading: true, show_root_full_path: false, heading_level: 3, show_bases: false, members_order: source}
