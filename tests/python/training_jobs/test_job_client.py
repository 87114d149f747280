"""The boto3 client and the Estimator."""

import json
import socket
from datetime import datetime, timezone

import botocore.exceptions
import botocore.validate
import numpy as np
import psutil
import pytest

from job_support import reporting, tar_of, untar, write_files
from jobs import DATA, python_with, run, succeed
from ringfuse import jobs
from s3_server import settings_for

QUICKLY = {"Delay": 0.1, "MaxAttempts": 1200}


@pytest.fixture
def client(training_jobs, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return jobs.client()


def wait_for(client, name):
    client.get_waiter("training_job_completed_or_stopped").wait(
        TrainingJobName=name, WaiterConfig=QUICKLY
    )
    return client.describe_training_job(TrainingJobName=name)


DIGITS = reporting("""
    import horovod, ringfuse as rf
    rf.init()
    total = int(rf.allreduce(rf.rank(), op=rf.Sum))
    report([total, rf.local_size(), os.environ["NCCL_DEBUG"], *sys.argv[1:]])
    if rf.rank() == 0:
        open("/opt/ml/model/weights", "w").write("trained")
""")


def test_a_request_written_for_sagemaker_runs_and_leaves_its_layout(client, s3, training_jobs):
    request = json.loads((DATA / "example_request.json").read_text())
    s3.put("digits/code.tar.gz", tar_of({"src/train_digits.py": DIGITS}))
    arn = client.create_training_job(**request)["TrainingJobArn"]
    ended = wait_for(client, "digits-ring-001")

    outputs = ["output/model.tar.gz", "output/output.tar.gz"]
    assert s3.keys("digits/output/digits-ring-001/")[:2] == outputs
    assert "profiler-report.html" in s3.keys(
        "digits/output/digits-ring-001/rule-output/ProfilerReport/profiler-output/"
    )
    profiled = s3.keys("digits/profiler-output/digits-ring-001/profiler-output/system/incremental/")
    assert {key.partition(".")[2] for key in profiled} == {"algo-1.json", "algo-2.json"}
    model, output = (untar(s3.get(f"digits/output/digits-ring-001/{key}")) for key in outputs)
    assert model == {"weights": "trained"}
    expected = [6, 2, "WARN", "--epochs", "3", "--note", "first try"]
    assert list(map(json.loads, output.values())) == [expected] * 4
    assert list(training_jobs.home.glob("jobs/*/hosts/algo-1/ml/code/trace.json"))

    assert {key: ended[key] for key in request} == request
    assert ended["TrainingJobArn"] == arn
    assert (
        ended["ModelArtifacts"]["S3ModelArtifacts"]
        == f"s3://demo/digits/output/digits-ring-001/{outputs[0]}"
    )
    assert (
        ended["CreationTime"]
        < ended["TrainingStartTime"]
        < ended["TrainingEndTime"]
        < datetime.now(timezone.utc)
    )
    del ended["ResponseMetadata"]
    shape = client.meta.service_model.operation_model("DescribeTrainingJob").output_shape
    botocore.validate.validate_parameters(ended, shape)


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_calls_are_answered_with_no_socket(training_jobs, monkeypatch, request):
    earlier = listening()  # Other tests' fixtures may have ports open in this process.
    client = request.getfixturevalue("client")
    monkeypatch.setattr(
        socket.socket, "__init__", lambda *_, **__: pytest.fail("a socket was made")
    )
    start = datetime.now(timezone.utc)
    for script in ("", "exit(1)", "import time; print('ready'); time.sleep(600)"):
        client.create_training_job(**(body := training_jobs.request(script)))
    with pytest.raises(client.exceptions.ResourceInUse):
        client.create_training_job(**body)
    with pytest.raises(client.exceptions.ResourceNotFound):
        client.describe_training_job(TrainingJobName="other")
    with pytest.raises(botocore.exceptions.ClientError, match=r"ValidationException.*RoleArn"):
        client.create_training_job(**body, Role="x")
    with pytest.raises(NotImplementedError, match="ListEndpoints"):
        client.list_endpoints()
    with pytest.raises(botocore.exceptions.WaiterError, match="terminal failure"):
        wait_for(client, "job-2")
    wait_for(client, "job-1")

    def names(**filters):
        pages = client.get_paginator("list_training_jobs").paginate(
            **filters, PaginationConfig={"PageSize": 2}
        )
        return [
            [job["TrainingJobName"][-1] for job in page["TrainingJobSummaries"]] for page in pages
        ]

    assert names() == [["3", "2"], ["1"]]
    assert names(SortBy="Status", SortOrder="Ascending", CreationTimeAfter=start) == [
        ["1", "2"],
        ["3"],
    ]
    assert names(StatusEquals="Failed") == names(NameContains="b-2") == [["2"]]
    assert names(CreationTimeBefore=start) == [[]]
    client.stop_training_job(TrainingJobName="job-3")
    assert wait_for(client, "job-3")["TrainingJobStatus"] == "Stopped"
    assert listening() <= earlier


def test_an_update_reaches_the_running_script(client, training_jobs):
    script = """
        import json, time
        print("ready")
        while json.load(open("/opt/ml/input/config/profilerconfig.json")).get("DisableProfiler"):
            time.sleep(0.05)
    """
    off = {"S3OutputPath": str(training_jobs.folder / "p"), "DisableProfiler": True}
    client.create_training_job(**training_jobs.request(script, ProfilerConfig=off))
    training_jobs.await_log("ready")
    assert training_jobs.describe()["ProfilingStatus"] == "Disabled"
    change = {"ProfilingIntervalInMilliseconds": 100}
    client.update_training_job(TrainingJobName="job-1", ProfilerConfig=change)
    assert wait_for(client, "job-1")["ProfilerConfig"] == {
        **off,
        **change,
        "DisableProfiler": False,
    }


def test_an_estimator_runs_its_script(training_jobs, tmp_path, monkeypatch, capsys):
    script = "import os, sys; print(sys.argv[1:], os.listdir(os.environ['SM_CHANNEL_TRAINING']))"
    write_files(tmp_path, {"src/my_train.py": script + "\nassert len(sys.argv) < 6", "data/a": ""})
    monkeypatch.chdir(tmp_path)
    estimator = jobs.Estimator(
        "my_train.py",
        "src",
        {"rate": np.float32(0.5), "word": "true"},
        instance_count=2,
        distribution={"smdistributed": {"dataparallel": {"enabled": True}}},
        role="any",
        framework_version="2.3",
        rules=[
            {"name": name, "rule_parameters": {"rule_to_invoke": name}}
            for name in ("Overfit", "ProfilerReport")
        ],
        tensorboard_output_config={"s3_output_path": "boards"},
    )
    estimator.fit(tmp_path / "data")
    printed = capsys.readouterr()
    assert "[1,mpirank:1,algo-2]<stdout>:['--rate', '0.5', '--word', 'true'] ['a']" in printed.out
    assert "on AWS: role, framework_version\n" in printed.err
    name, ended = estimator.latest_training_job.name, estimator.latest_training_job.describe()
    assert name.startswith("my-train-20")
    assert estimator.model_data == f"{training_jobs.home}/output/{name}/output/model.tar.gz"
    assert (
        estimator.latest_job_tensorboard_artifacts_path()
        == f"{tmp_path}/boards/{name}/tensorboard-output"
    )
    assert ended["DebugHookConfig"] == {"S3OutputPath": f"{training_jobs.home}/output"}
    assert ended["ProfilerRuleConfigurations"][0]["RuleConfigurationName"] == "ProfilerReport"

    estimator.set_hyperparameters(more=1)
    with pytest.raises(jobs.TrainingJobFailed, match="AssertionError"):
        estimator.fit("data", logs=False)
    with pytest.raises(TypeError, match="the nearest is instance_count"):
        jobs.Estimator("my_train.py", train_instance_count=2)
    with pytest.raises(TypeError, match="dependencies takes a list, not 'library'"):
        jobs.Estimator("my_train.py", dependencies="library")


WITH_THE_SDK = """
import json, sys
from sagemaker import debugger, inputs, instance_group
from ringfuse.jobs import Estimator

group = instance_group.InstanceGroup("trainers", "ml.c5.xlarge", 1)
estimator = Estimator(
    "train.py",
    instance_groups=[group],
    distribution={"mpi": {"enabled": True}, "instance_groups": [group]},
    rules=[
        debugger.Rule.sagemaker(debugger.rule_configs.loss_not_decreasing()),
        debugger.ProfilerRule.sagemaker(debugger.rule_configs.ProfilerReport()),
    ],
    debugger_hook_config=debugger.DebuggerHookConfig(
        collection_configs=[debugger.CollectionConfig("weights", {"save_interval": "5"})]
    ),
    profiler_config=debugger.ProfilerConfig(system_monitor_interval_millis=100),
    tensorboard_output_config=debugger.TensorBoardOutputConfig("boards", "/opt/ml/tb"),
)
estimator.fit({"a": inputs.TrainingInput("train.py", "ShardedByS3Key")}, job_name="sdk")
"""


@pytest.mark.full
def test_an_estimator_takes_the_sdks_objects(training_jobs, tmp_path, wheel):
    python = python_with(tmp_path, wheel, "sagemaker<3")
    write_files(tmp_path, {"train.py": ""})
    options = {"cwd": tmp_path, **settings_for("http://127.0.0.1:9"), **training_jobs.variables}
    refused = run(python, "-c", WITH_THE_SDK, **options)
    assert "'ringfuse[profiler]'" in refused.stdout  # Where the SDK sends tracebacks.
    succeed("uv", "pip", "install", "--python", python, f"{wheel}[profiler]")
    succeed(python, "-c", WITH_THE_SDK, **options)  # The refused job has not taken the name.
    training_jobs.name = "sdk"
    ended = training_jobs.describe()
    collections = ended["DebugHookConfig"]["CollectionConfigurations"]
    assert [each["CollectionName"] for each in collections] == ["losses", "weights"]
    assert ended["DebugRuleConfigurations"][0]["RuleParameters"] == {
        "rule_to_invoke": "LossNotDecreasing"
    }
    assert len(ended["ProfilerRuleConfigurations"]) == 1
    assert ended["ProfilerConfig"]["ProfilingIntervalInMilliseconds"] == 100
    assert ended["TensorBoardOutputConfig"]["LocalPath"] == "/opt/ml/tb"
