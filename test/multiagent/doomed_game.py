"""A user's module for self-play. Its env sends the process the signal that GAME_SIGNAL names."""

import itertools
import os
import signal

from rlkit.multiagent import SelfPlay
from test.multiagent.envs import tic_tac_toe

policy_mapping = SelfPlay(every=14, opponent="losses", pool_size=2)
_calls = itertools.count(1)


def make_env():
    env = tic_tac_toe()
    step = env.step

    def step_or_signal(action):
        if action is not None and next(_calls) == 48 and "GAME_SIGNAL" in os.environ:
            signal.raise_signal(signal.Signals[os.environ["GAME_SIGNAL"]])
        step(action)

    env.step = step_or_signal
    return env
