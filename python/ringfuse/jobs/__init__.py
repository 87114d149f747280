"""SageMaker's training jobs, on your own machines."""

from .._job_store.strategies import Cluster, Host, Launch, Process
from ._api.client import client
from ._api.estimator import Estimator, TrainingJobFailed

__all__ = ["Cluster", "Estimator", "Host", "Launch", "Process", "TrainingJobFailed", "client"]
