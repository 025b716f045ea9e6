"""The errors and warnings that callers may want to catch by name."""


class NonFiniteError(ValueError):
    """A reward, observation, loss or gradient is NaN or infinite."""


class UnsupportedSpaceError(TypeError):
    """An algorithm was given a space that it cannot work with."""


class EnvWorkerError(RuntimeError):
    """A process that hosts envs died or stopped answering."""


class LearnerError(RuntimeError):
    """One of a run's several learners died, stopped answering, or drifted from the rest."""


class CheckpointError(ValueError):
    """A checkpoint cannot be written, read, or loaded into the given objects."""


class DatasetError(ValueError):
    """A dataset cannot be read or written. The message names the file, the place and the field."""


class CaptureWarning(UserWarning):
    """A step runs in eager PyTorch, with the same results but more slowly."""


class NotLearningWarning(UserWarning):
    """A run's records show that it is not learning. The message says why, and what to try."""


class InexactResumeWarning(UserWarning):
    """A run was resumed, but will not equal an unbroken run bit for bit."""
