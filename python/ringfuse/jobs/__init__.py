"""SageMaker's training jobs, on your own machines."""

from ._client import client
from ._estimator import Estimator, TrainingJobFailed
from ._strategies import Cluster, Host, Launch, Process

__all__ = ["Cluster", "Estimator", "Host", "Launch", "Process", "TrainingJobFailed", "client"]
