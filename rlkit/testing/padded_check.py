"""Checks that a policy minds neither the order of a set or of a graph's nodes, nor padding."""

from typing import Any, cast

import numpy as np
from gymnasium import Env, spaces

from rlkit.policy import BasePolicy
from rlkit.spaces import Padder, pick
from rlkit.spaces.columns import keyed
from rlkit.testing.close import Tolerance, find_mismatch

_ROUNDING = Tolerance(1e-4, 1e-5, equal_nan=False)


def check_order_and_padding(policy: BasePolicy, env: Env) -> None:
    """For an env whose observation is a Dict, and whose sets are not stacked.

    Raises:
        AssertionError: If the policy picks another element, or its outputs change.
    """
    rng, widths = np.random.default_rng(0), cast(Padder, policy.padder).widths
    for seed in range(3):
        obs = env.reset(seed=seed)[0]
        other, orders = dict(obs), {}
        for key, value in obs.items():
            if isinstance(value, spaces.GraphInstance):
                other[key], orders[key] = renumbered(value, rng)
            elif isinstance(env.observation_space[key], spaces.Sequence):  # type: ignore[index]
                orders[key] = rng.permutation(len(value))
                other[key] = tuple(value[position] for position in orders[key])
        widths.clear()
        expected = _outputs(policy, obs, {})
        found = {"in another order": _outputs(policy, other, orders)}
        for axis in widths:
            widths[axis] += 4
        found["with more padding"] = _outputs(policy, obs, {})
        for name, outputs in found.items():
            if mismatch := find_mismatch(outputs, expected, name, _ROUNDING):
                raise AssertionError(f"{mismatch}.")


def renumbered(
    graph: spaces.GraphInstance, rng: np.random.Generator
) -> tuple[spaces.GraphInstance, np.ndarray]:
    """The same graph with its nodes and edges in another order, and each node's old number."""
    nodes: Any = graph.nodes
    order = rng.permutation(len(nodes))
    if graph.edge_links is None:
        return graph._replace(nodes=nodes[order]), order
    edges: Any = graph.edges
    shuffled = rng.permutation(len(graph.edge_links))
    links = np.argsort(order)[graph.edge_links[shuffled]]
    edges = None if edges is None else edges[shuffled]
    return spaces.GraphInstance(nodes[order], edges, links), order


def _outputs(policy: BasePolicy, obs: object, orders: dict[str, np.ndarray]) -> dict[str, Any]:
    """Its action, with picks by their position before `orders`, and what it says of it."""
    action, _, details = policy.act(obs, info={}, details=True)
    outputs = {name: details[name] for name in ("log_prob", "value") if name in details}
    for leaf in policy.action_codec.leaves:
        chosen = pick(keyed(action, policy.action_space), leaf.path)
        outputs[leaf.name] = np.asarray(
            orders[leaf.among][chosen] if leaf.among in orders else chosen
        )
    return outputs
