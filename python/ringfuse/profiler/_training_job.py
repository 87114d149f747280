"""A job's profile, for a notebook."""

from __future__ import annotations

import functools
import time
from typing import Any

from .._job_store.queries import describe, synced_uri
from ._readers import AlgorithmMetricsReader, SystemMetricsReader

_SECONDS_BETWEEN_LOOKS = 0.5


class TrainingJob:
    """`region` means nothing here."""

    def __init__(self, training_job_name: str, region: str | None = None) -> None:
        self.name = self.training_job_name = training_job_name
        self.ds = self.describe_training_job()
        self.profiler_config = self.ds.get("ProfilerConfig", {})
        self.profiler_s3_output_path = synced_uri(training_job_name, "profiler")

    def get_config_and_profiler_s3_output_path(self) -> tuple[dict[str, Any], str]:
        return self.profiler_config, self.profiler_s3_output_path

    @functools.cached_property
    def system_metrics_reader(self) -> SystemMetricsReader:
        return self.get_systems_metrics_reader()

    @functools.cached_property
    def framework_metrics_reader(self) -> AlgorithmMetricsReader:
        return self.get_framework_metrics_reader()

    def describe_training_job(self) -> dict[str, Any]:
        return describe(self.training_job_name)

    def wait_for_sys_profiling_data_to_be_available(self) -> None:
        """Or for the job to end."""
        self._wait(self.get_systems_metrics_reader(), "system metrics")

    def wait_for_framework_profiling_data_to_be_available(self) -> None:
        """Or for the job to end."""
        self._wait(self.get_framework_metrics_reader(), "framework metrics")

    def get_systems_metrics_reader(self) -> SystemMetricsReader:
        return SystemMetricsReader(self.profiler_s3_output_path)

    def get_framework_metrics_reader(self) -> AlgorithmMetricsReader:
        return AlgorithmMetricsReader(self.profiler_s3_output_path)

    def _wait(self, reader: SystemMetricsReader | AlgorithmMetricsReader, what: str) -> None:
        while True:
            described = self.describe_training_job()
            reader.refresh_event_file_list()
            if reader.get_timestamp_of_first_available_file():
                return
            if "TrainingEndTime" in described:
                print(
                    f"{self.training_job_name} is {described['TrainingJobStatus']}, with no {what}"
                )
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
