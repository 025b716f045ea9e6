"""A user's module for self-play. Its env sends the process the signal that GAME_SIGNAL names."""

import os
import signal

from rlkit.multiagent import SelfPlay
from test.multiagent.envs import tic_tac_toe

policy_mapping = SelfPlay(every=14, opponent="losses", pool_size=2)


def make_env():
    env = tic_tac_toe()
    step = env.step

    def step_or_signal(action):
        if action is not None and "GAME_SIGNAL" in os.environ:
            # Counted outside the game, or a resume would rightly miss this state of the env's.
            os.environ["GAME_MOVES"] = str(int(os.environ.get("GAME_MOVES", "0")) + 1)
            if os.environ["GAME_MOVES"] == "48":
                signal.raise_signal(signal.Signals[os.environ["GAME_SIGNAL"]])
        step(action)

    env.step = step_or_signal
    return env
