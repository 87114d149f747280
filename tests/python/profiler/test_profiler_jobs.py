"""The profiler in a training job: its files, its rules' statuses, updates, and the example."""

import json

import botocore.exceptions
import nbformat
import pytest
from smdebug.profiler.analysis.notebook_utils.training_job import TrainingJob

from job_support import MPI, eventually
from profiler_support import findings
from ringfuse import jobs

LATE = """
    import os, time, ringfuse as rf
    rf.init()
    while not rf.allreduce(int(os.path.exists(os.environ["END"])), op=rf.Sum):
        with rf.span("forward"): time.sleep(0.05 if rf.rank() else 0.005)
        with rf.span("backward"): pass
"""


def rule(name, invoked=None, **parameters):
    return {
        "RuleConfigurationName": name,
        "RuleParameters": {"rule_to_invoke": invoked or name, **parameters},
    }


def statuses(described):
    listed = described["ProfilerRuleEvaluationStatuses"]
    return {each["RuleConfigurationName"]: each["RuleEvaluationStatus"] for each in listed}


def test_a_job_is_profiled_after_an_update_and_keeps_its_report_current(
    training_jobs, s3, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    training_jobs.start(
        LATE,
        hosts=2,
        distribution=MPI,
        Environment={"END": str(tmp_path / "end")},
        ProfilerConfig={"S3OutputPath": "s3://demo/live", "DisableProfiler": True},
    )
    training_jobs.await_log("Training on")
    assert not s3.keys("live/job-1/profiler-output/system/")
    client, often = jobs.client(), {"scan_interval_us": "2000000"}
    with pytest.raises(botocore.exceptions.ClientError, match="S3OutputPath cannot change"):
        client.update_training_job(
            TrainingJobName="job-1", ProfilerConfig={"S3OutputPath": "s3://demo/x"}
        )
    rules = [
        rule("report", "ProfilerReport", **often),
        rule("Straggler", **often),
        rule("BatchSize"),
    ]
    client.update_training_job(
        TrainingJobName="job-1",
        ProfilerConfig={"ProfilingIntervalInMilliseconds": 100},
        ProfilerRuleConfigurations=[{**each, "RuleEvaluatorImage": "any"} for each in rules],
    )

    job = TrainingJob("job-1")
    job.wait_for_sys_profiling_data_to_be_available()
    job.wait_for_framework_profiling_data_to_be_available()
    assert job.profiler_s3_output_path == "s3://demo/live/job-1/profiler-output"
    eventually(lambda: statuses(job.describe_training_job())["Straggler"] == "IssuesFound")
    output = tmp_path / "out/job-1/rule-output/report/profiler-output"
    assert "Rank 1 on algo-2 is" in (output / "profiler-report.html").read_text()
    assert statuses(job.describe_training_job())["report"] == "InProgress"

    (tmp_path / "end").touch()
    assert statuses(training_jobs.wait()) == {
        "report": "IssuesFound",
        "Straggler": "IssuesFound",
        "BatchSize": "Error",
    }
    assert "has not ended" not in (output / "profiler-report.html").read_text()
    assert (
        json.loads((output / "profiler-reports/Straggler.json").read_text())["RuleTriggered"] == 1
    )
    usage = json.loads((output / "profiler-reports/OverallSystemUsage.json").read_text())
    assert list(usage["Details"]) == ["algo-1", "algo-2"]
    nbformat.validate(nbformat.read(output / "profiler-report.ipynb", as_version=4))
    assert ("Straggler", 1) in [(each["rule"], each["rank"]) for each in findings("job-1")]


def test_a_wait_ends_with_the_job(training_jobs, capsys):
    training_jobs.start("", ProfilerRuleConfigurations=[rule("Straggler")])
    (job := TrainingJob("job-1")).wait_for_framework_profiling_data_to_be_available()
    assert "job-1 is Completed, with no framework metrics" in capsys.readouterr().out
    assert job.get_framework_metrics_reader().get_timestamp_of_latest_available_file() == 0
    assert statuses(job.describe_training_job()) == {"Straggler": "Error"}


@pytest.mark.quick_only("fields0-threshold", "fields3-absolute path")
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ProfilerRuleConfigurations": [rule("Straggler", threshold="high")]}, "threshold"),
        ({"ProfilerRuleConfigurations": [rule("../x", "Straggler")]}, "cannot name the folder"),
        ({"ProfilerConfig": {"ProfilingParameters": {"Detailed": "{}"}}}, "has no key"),
        ({"ProfilerConfig": {"ProfilingParameters": {"LocalPath": "here"}}}, "absolute path"),
    ],
)
def test_a_bad_rule_or_config_is_refused_before_anything_starts(training_jobs, fields, cause):
    refused = training_jobs.submit(training_jobs.request("", **fields))
    assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
    assert not list(training_jobs.home.glob("jobs/*"))


def test_a_job_that_took_no_step_is_not_called_clear(training_jobs):
    rules = [rule("ProfilerReport"), rule("MaxInitializationTime")]
    training_jobs.run("import time; time.sleep(1)", ProfilerRuleConfigurations=rules)
    assert set(statuses(training_jobs.describe()).values()) == {"Error"}
