site_name: banditfleet
strict: true

theme:
  name: material
  font: false  # the reader's own fonts, so that nothing is fetched from another host
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

hooks:
  - docs/hooks.py

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub and its like, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: index.md
  - Tutorial: tutorial/index.md
  - Guides:
      - Research:
          - guides/simulating.md
          - guides/extending.md
          - guides/drift.md
          - guides/covert.md
      - Fault tests:
          - guides/faults.md
          - guides/testing.md
          - guides/programs.md
          - guides/chaos.md
          - guides/telemetry.md
      - Real sensors:
          - guides/judging.md
          - guides/watching.md
          - guides/devices.md
          - guides/sleeping.md
          - guides/published-sensors.md
          - guides/operating.md
          - guides/dashboards.md
      - Any run:
          - guides/reports.md
          - guides/clusters.md
          - guides/computers.md
          - guides/brokers.md
          - guides/compose.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/scenarios.md
      - reference/noise.md
      - reference/own-code.md
      - reference/faults.md
      - reference/telemetry.md
      - reference/rules.md
      - reference/covert.md
      - reference/runs.md
      - reference/sweeps.md
      - reference/operating.md
      - reference/logs.md
      - reference/watch.md
      - reference/brokers.md
      - reference/protocol.md
  - Internals:
      - internals/architecture.md
      - internals/contributing.md
      - Mechanisms:
          - internals/processes.md
          - internals/delivery.md
          - internals/record.md
          - internals/comparisons.md
          - internals/trials.md
          - internals/compiling.md
          - internals/covert.md
          - internals/judging.md
      - Measurements:
          - internals/results.md
          - internals/performance.md
  - Changelog: repository/CHANGELOG.md
