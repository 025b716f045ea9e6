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
            extensions: [scripts/declared_members.py]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            # What is not public. test/test_public_api.py reads these too.
            filters:
              - "!^_"
              # Plumbing of the trainer and its sources
              - "!^(check|curve|film|forget_buffer|is_due|is_periodic|iterate|join|needs_span|replays)$"
              - "!^(accept_hyperparameters|around|check_hyperparameters)$"
              # Plumbing of buffers
              - "!^(check_rewards|ends|follow_goals|for_targets|has|importance_weights|relabel)$"
              - "!^(adopt|check_writes_with|deal|regroup|sample_with)$"
              - "!^(relabels|write)$"  # api.md lists Logger.write by itself
              # Plumbing between policies and collectors
              - "!^(acts_natively|acting|decide|has_actor)$"
              - "!^(new_step|normalizers|recipe|record_observations|records_observations|refresh)$"
              - "!^(refusal|wants_seeding|is_resizing)$"
              - "!^(correlates_noise|masks_are_joint|network_state|note_masks|outputs)$"
              # Plumbing of learners and networks
              - "!^(default_spec|initial_state|prioritize|restart|state_after|take_pending|waiting)$"
              - "!^(declared|draw_goals|merge_if_due|passes|renew|seat|weak_reference)$"
              # Plumbing of native loops
              - "!^(add_count|add_output_check|add_schedules|add_to|bind_sample|convert_rewards)$"
              - "!^(enter|is_plain|run_natively|sampler_for|scheduled|units)$"
              - "!^(add_rewards|features_have_tail|has_memory|has_own_decay|moments_of|padder)$"
              - "!^(reach|reset_columns|step_columns|take_rewards)$"
              # Plumbing inside algorithms
              - "!^(critic_step|descend|differentiate|discriminator_step|draw_fractions)$"
              - "!^(estimate_advantages|expected_q|first|fisher_product|improve_actor|judge)$"
              - "!^(objective|policy_gradient|pooled|second|soft_maximum|sources|take_step)$"
              - "!^(td_error|try_step|update_target)$"
              - "!^(add_rollout|check_masks|number_states|plan|planning_step|task)$"
              - "!^(improve_perturbation|latents|margins|proposer|running_sum)$"
              - "!^(lowest_mean|return_unit|returns_seen|target_range)$"
              # Plumbing of cost limits
              - "!^(cost_values|counts|end_round|inverse_unit|prices|record_episodes)$"
              - "!^(reward_squares|squares|take_sums|uses)$"
              # Plumbing of many agents and workers
              - "!^(advance|assign|chances|check_id|drop_retired|fill|follows|holders|inherit)$"
              - "!^(is_mapped|notes|only|peek|playing|report_workers|seats|seed_for)$"
              - "!^(payload|rows|statistics)$"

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
      - From your env to a deployed policy: walkthrough.md
      - Concepts: concepts.md
      - Coming from another library: migrating.md
  - How to:
      - Train: training.md
      - Use your own env: own-env.md
      - Write an env in PyTorch: tensor-envs.md
      - Port a Python env: porting-an-env.md
      - Use any units: units.md
      - Use your own network or loss: policies.md
      - Write an algorithm: extending.md
      - Choose an optimiser: optimizers.md
      - Speed up your own script: compile.md
      - Use nested spaces and masks: spaces.md
      - Use sets, graphs and text: sets.md
      - Remember the past: memory.md
      - Show critics more: critic-only.md
      - Resume: checkpoints.md
      - Fine-tune: fine-tuning.md
      - Sweep and tune: sweeps.md
      - Make reports and videos: reports.md
      - Export: export.md
      - Train many agents: multiagent.md
      - Learn from a dataset: offline.md
      - Judge a policy from logs: estimating.md
      - Learn from sparse rewards: sparse-rewards.md
      - Keep a limit on cost: cost-limits.md
      - Sample on many cores: workers.md
      - Learn on many cores: learners.md
      - Test an env or algorithm: testing.md
  - Measured:
      - Algorithms: algorithms.md
      - Speed: speed.md
  - The parts:
      - Batch: batch.md
      - Replay buffers: buffers.md
      - Vector envs: envs.md
      - Wrappers that learn: wrappers.md
      - Collecting: collecting.md
      - Capture: capture.md
  - Reference:
      - Formats and limits: formats.md
      - Operations that compile: operations.md
      - Results and logs: results.md
      - Datasets: datasets.md
      - Checkpoint format: checkpoint-format.md
      - API: api.md
      - Changelog: changelog.md
      - Architecture and contributing: contributing.md
