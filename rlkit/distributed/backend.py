"""All that a back end must do: start a worker, and carry one request and its reply at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class Lost(Exception):
    """The worker is gone. The message completes the sentence "Worker 2 ..."."""


class Link(Protocol):
    """The learner's end of one worker, which answers with `rlkit.distributed.worker.answer`."""

    def send(self, request: Any) -> None:
        """Never waits for the worker. A death shows when the reply is due."""

    def receive(self) -> Any:
        """The reply, once `Backend.ready` has named this link. Raises `Lost`."""

    def kill(self) -> None: ...


class Backend(Protocol):
    def start(self, name: str, variables: Mapping[str, str]) -> Link:
        """A new worker with these extra environment variables. Does not wait for it."""

    def ready(self, links: Sequence[Any], seconds: float) -> list[Any]:
        """Those with a reply or a death to report, after waiting at most so long for one."""

    def close(self, links: Sequence[Any]) -> None:
        """End these workers, letting the idle ones close their envs first."""
