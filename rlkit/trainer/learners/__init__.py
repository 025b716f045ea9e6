"""A run with several learners. Each has envs and a buffer, and all take the same gradient steps.

The `Leader` is in the Trainer, and so alone in logging, evaluating and deciding. It gives orders to
a `Follower` in each other process. What both kinds do in an iteration is in `Member`.
"""
