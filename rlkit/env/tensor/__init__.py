"""Envs that are written in batched PyTorch. The one part of `rlkit.env` that imports torch.

A user subclasses `base.TensorEnv`. A `simulator` keeps its state and captures its methods, which
`forms` checks. `vector` and `games` make a vector env of that, `views` makes Gymnasium's envs, and
`making` chooses among them.
"""
