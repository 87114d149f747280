import functools
from typing import Any

from ringfuse import jobs, profiler


class TrainingJob(profiler.TrainingJob):
    @functools.cached_property
    def sm_client(self) -> Any:
        return jobs.client()

    def get_sm_client(self) -> Any:
        return self.sm_client
