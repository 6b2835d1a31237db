site_name: ppo-gym
strict: true
use_directory_urls: false # so that the site also opens from the disk
exclude_docs: "*.py"
not_in_nav: /repository/
validation:
  anchors: warn
hooks: [docs/site_hooks.py]

nav:
  - Start: [Overview: index.md, tutorial.md]
  - Guides: [control.md, your-own-task.md, agents.md, runs.md, reading-a-run.md, extending.md, devices.md]
  - Explanation: [how-it-works.md, fast-paths.md, results.md]
  - Reference: [environments.md, data.md, settings.md, api.md]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: true
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: { warnings: false }
