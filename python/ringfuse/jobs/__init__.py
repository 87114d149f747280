"""SageMaker's training jobs, on your own machines."""

from ._api.aws.activation import activate
from ._api.client import client
from ._api.estimator import Estimator, TrainingJobFailed
from ._strategies import Cluster, Host, Launch, Process

__all__ = [
    "Cluster",
    "Estimator",
    "Host",
    "Launch",
    "Process",
    "TrainingJobFailed",
    "activate",
    "client",
]
