"""A vector env whose envs run as actors of a Ray cluster."""

from collections.abc import Sequence
from typing import ClassVar

from rlkit.env.backends.hosted import EnvFn
from rlkit.env.backends.subproc import SubprocVectorEnv
from rlkit.process.child import Launcher
from rlkit.process.ray import RayLauncher


class RayVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` whose workers are Ray actors, each of which takes one core.

    It uses the cluster that this process has joined, or else joins the one at `address`.
    """

    _own: ClassVar[tuple[str, ...]] = ("_address",)

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        address: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        envs_per_worker: int = 1,
        replay: bool | int | None = None,
    ) -> None:
        self._address = address
        super().__init__(
            env_fns,
            wait_num,
            timeout,
            step_timeout=step_timeout,
            max_restarts=max_restarts,
            envs_per_worker=envs_per_worker,
            replay=replay,
        )

    def _launcher(self, context: str | None) -> Launcher:
        return RayLauncher(self._address)
