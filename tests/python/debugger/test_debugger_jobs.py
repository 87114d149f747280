"""The debugger in a training job: its rules' statuses, the stop action, and the example."""

import json

import pytest
import yaml
from smdebug.trials import create_trial

from debugger_support import verdicts, with_status
from job_support import write_files
from jobs import INSTALL_SECONDS, ROOT

STOP = json.dumps({"name": "stoptraining"})
# It needs no framework, and so starts at once.
SCALARS = """
    import sys, time
    from ringfuse.debugger._record.hook import BaseHook
    hook = BaseHook.create_from_json_file()
    for step in range(30):
        hook.save_scalar("loss", 30 - step, sm_metric=True)
    time.sleep(600 * ("--hang" in sys.argv))
"""
CUSTOM = """
    import os
    from smdebug.rules.rule import Rule
    class Small(Rule):
        def __init__(self, base_trial, limit):
            super().__init__(base_trial)
            self.limit = float(limit)
        def invoke_at_step(self, step):
            print("looking")
            return self.base_trial.tensor("scalar/loss").value(step) < self.limit
    class Crashing(Rule):
        def invoke_at_step(self, step):
            os._exit(9)
"""


def rule(name, **parameters):
    return {"RuleConfigurationName": name, "RuleParameters": {"rule_to_invoke": name, **parameters}}


def statuses(description):
    return {
        each["RuleConfigurationName"]: (each["RuleEvaluationStatus"], each.get("StatusDetails", ""))
        for each in description["DebugRuleEvaluationStatuses"]
    }


def test_describe_has_each_rules_verdict_and_the_store_has_the_run(training_jobs, s3, tmp_path):
    source = str(write_files(tmp_path, {"rules.py": CUSTOM}) / "rules.py")
    custom = rule("Small", source_s3_uri=source, limit="5"), rule("Crashing", source_s3_uri=source)
    training_jobs.run(
        SCALARS,
        DebugHookConfig={"S3OutputPath": "s3://demo/verdicts"},
        DebugRuleConfigurations=[rule("LossNotDecreasing"), rule("DeadRelu"), *custom],
    )
    found = statuses(described := training_jobs.describe())
    assert found.pop("LossNotDecreasing") == ("NoIssuesFound", "")
    assert found.pop("Small") == ("IssuesFound", "At step 26: Small's condition held.")
    assert found.pop("Crashing") == ("Error", "The rule's process ended with status 9")
    assert found["DeadRelu"][0] == "Error"
    [metric] = described["FinalMetricDataList"]
    assert (metric["MetricName"], metric["Value"]) == ("scalar/loss_GLOBAL", 1)
    stored = {key.partition("/")[0] for key in s3.keys("verdicts/job-1/debug-output/")}
    assert stored == {"collections", "events", "index", "training_job_end.ts"}
    assert verdicts("job-1")["LossNotDecreasing"]["status"] == "NoIssuesFound"


def test_a_stalled_job_is_stopped(training_jobs):
    stalled = rule("StalledTrainingRule", threshold="3", stop_training_on_fire="True")
    hang = {"hang": "1"}
    training_jobs.run(
        SCALARS, hyperparameters=hang, DebugRuleConfigurations=[stalled], ending="Stopped"
    )
    status, details = statuses(training_jobs.describe())["StalledTrainingRule"]
    assert (status, "No step began" in details) == ("IssuesFound", True)


@pytest.mark.quick_only("fields1-patience", "fields3-no key")
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"DebugRuleConfigurations": [rule("LosNotDecreasing")]}, "LossNotDecreasing"),
        ({"DebugRuleConfigurations": [rule("Overfit", patience="0")]}, "patience"),
        ({"DebugRuleConfigurations": [rule("Overfit", action_json="stop")]}, "must be JSON"),
        ({"DebugHookConfig": {"S3OutputPath": "o", "HookParameters": {"save": "1"}}}, "no key"),
    ],
)
def test_a_bad_rule_or_config_is_refused_before_anything_starts(training_jobs, fields, cause):
    refused = training_jobs.submit(training_jobs.request("", **fields))
    assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
    assert not list(training_jobs.home.glob("jobs/*"))


def run_example(jobs, script, **hyperparameters):
    job = yaml.safe_load((ROOT / "examples/fashion_mnist_debugger_job.yaml").read_text())
    job["HyperParameters"] |= {
        "sagemaker_submit_directory": str(ROOT / "examples"),
        "sagemaker_program": f"fashion_mnist_{script}.py",
        **hyperparameters,
    }
    job["OutputDataConfig"]["S3OutputPath"] = job["DebugHookConfig"]["S3OutputPath"] = "out"
    jobs.variables |= {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": ""}
    jobs.submit(job, timeout=INSTALL_SECONDS, cwd=jobs.folder)
    return jobs.describe(), jobs.folder / "out" / jobs.name / "debug-output"


@pytest.mark.full
def test_with_a_learning_rate_of_0_the_example_is_stopped_and_describe_says_why(training_jobs):
    described, _ = run_example(
        training_jobs, "smdistributed", lr=0, epochs=999, **{"batch-size": 8}
    )
    assert described["TrainingJobStatus"] == "Stopped", training_jobs.log()
    status, details = statuses(described)["LossNotDecreasing"]
    assert (status, "was told to stop" in details) == ("IssuesFound", True)
    assert "LossNotDecreasing fired" in described["SecondaryStatusTransitions"][-1]["StatusMessage"]


@pytest.mark.full
@pytest.mark.parametrize("script", ["smdistributed", "smdebug"])
def test_the_example_trains_with_all_rules_clear(training_jobs, script):
    described, run = run_example(training_jobs, script)
    assert described["TrainingJobStatus"] == "Completed", training_jobs.log()
    assert described["FinalMetricDataList"][0]["Value"] >= 0.85
    assert list(statuses(described).values()) == [("NoIssuesFound", "")] * 4
    assert not with_status("IssuesFound", verdicts(run))
    assert create_trial(run).has_tensor("scalar/test_accuracy") == (script == "smdebug")
