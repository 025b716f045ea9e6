"""An evaluation whose envs are made in a worker, and never in this process."""

from typing import Any

from rlkit.atomic import replace_bytes
from rlkit.data import CollectStats
from rlkit.distributed.site import WorkerSite
from rlkit.policy.protocol import Trainable
from rlkit.trainer.evaluation import video
from rlkit.trainer.evaluation.evaluator import Evaluation
from rlkit.trainer.evaluation.overrides import Overrides
from rlkit.trainer.evaluation.process import EvaluationProcess


class WorkerEvaluation(Evaluation):
    """Plays in a worker of its own at `site`. A copy of it is plain, and plays where it is.

    In a run, that worker stays from the first evaluation until `close`. Otherwise each evaluation
    starts and ends one.
    """

    def __init__(self, env: object, site: WorkerSite, **options: Any) -> None:
        super().__init__(env, **options)
        self._process, self._keeps_worker = EvaluationProcess(self, site), False

    @property
    def process(self) -> EvaluationProcess:
        return self._process

    def join(self, *arguments: Any) -> None:
        super().join(*arguments)
        self._keeps_worker = True  # not before, as a run that fails to start is never closed

    def run(self, policy: Trainable, *arguments: Any, **keywords: Any) -> CollectStats:
        return self._call("run", policy, *arguments, **keywords)

    def film(
        self, policy: Trainable, file: object, *arguments: Any, **keywords: Any
    ) -> CollectStats:
        path = video.check_file(file)
        stats, content = self._call("film", policy, path.suffix, *arguments, **keywords)
        replace_bytes(path, content)
        return stats

    def close(self) -> None:
        self._keeps_worker = False
        self._process.close()

    def _try_env(self, policy: Trainable) -> None:
        self._call("_try_env", policy)

    def _check_read(self, policy: Trainable, overrides: Overrides, deterministic: bool) -> None:
        if overrides.values:
            try:
                self._call("_check_read", policy, overrides, deterministic)
            except BaseException:  # the run may be failing to start
                self._process.close()
                raise

    def _call(self, method: str, policy: Trainable, *arguments: object, **keywords: object) -> Any:
        process = self._process
        try:
            return process.wait(process.start(method, policy, *arguments, **keywords)).result()
        finally:
            if not self._keeps_worker:
                process.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_process"}
        return object.__new__, (Evaluation,), state
