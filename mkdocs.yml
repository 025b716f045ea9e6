site_name: rlkit
site_description: Reinforcement learning in plain PyTorch, at native speed
use_directory_urls: false  # so that site/index.html opens from the disk

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host; Pygments colours the code instead
  navigation_depth: 2
extra_css: [style.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            # What is not public. test/test_public_api.py reads these too.
            filters:
              - "!^_"
              - "!^(acts_natively|decide|repeater|normalizers|records_observations|record_observations)$"
              - "!^(new_step|refresh|recipe|has_actor|stores_log_prob)$"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Installing: install.md
      - Quick start: quickstart.md
      - Concepts: concepts.md
      - Coming from another library: migrating.md
  - How to:
      - Train: training.md
      - Use your own env: own-env.md
      - Use your own network, loss or algorithm: policies.md
      - Use masks and memory: spaces.md
      - Resume: checkpoints.md
      - Sweep and tune: sweeps.md
      - Make reports and videos: reports.md
      - Export: export.md
      - Train many agents: multiagent.md
      - Learn from a dataset: offline.md
      - Learn from sparse rewards: sparse-rewards.md
      - Scale out: workers.md
      - Test an env or algorithm: testing.md
  - Measured:
      - Algorithms: algorithms.md
      - Speed: speed.md
  - The parts:
      - Batch: batch.md
      - Replay buffers: buffers.md
      - Vector envs: envs.md
      - Collecting: collecting.md
      - Capture: capture.md
  - Reference:
      - Formats and limits: formats.md
      - Results and logs: results.md
      - Datasets: datasets.md
      - Checkpoint format: checkpoint-format.md
      - API: api.md
      - Architecture and contributing: contributing.md
