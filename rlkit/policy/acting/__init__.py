"""From observations to actions, for collecting, evaluation, inference and export."""
