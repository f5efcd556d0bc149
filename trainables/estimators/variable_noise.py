"""The base class of estimators for normal means with variable noise (Ottlik et al., Appendix C)."""

from trainables.estimators.base import Estimator
from trainables.tasks.base import Task
from trainables.tasks.normal_means import NormalMeans


class VariableNoiseEstimator(Estimator):
    task_type = NormalMeans

    @classmethod
    def is_default_for(cls, task: Task, k: float) -> bool:
        return isinstance(task, NormalMeans) and len(task.noise_levels) > 1
