"""The envs under `tensor:`, one file for each. `rlkit.env.tensor_ids` lists them."""
