"""Starts, calls and ends child processes, on this machine or on Ray. It imports no torch.

Subprocess envs, rollout workers, parallel evaluation and the trials of a sweep each define a
`Server`, which a `Pool` runs in children that a `Launcher` starts.
"""
