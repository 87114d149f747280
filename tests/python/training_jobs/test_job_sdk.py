"""SageMaker's real SDK and plain boto3, answered here. They run only where there is no network."""

import shutil
import site
import socket
import sys
import textwrap

import nbformat
import pytest

from job_support import write_files
from jobs import INSTALL_SECONDS, ROOT, SCRIPTS, needs_root, succeed


def beside_the_tests_packages(folder, *requirements):
    uv, python = shutil.which("uv"), folder / "bin/python"
    succeed(uv, "venv", "--python", sys.executable, folder)
    wanted = *requirements, "s3fs", "numpy<2.6"
    succeed(uv, "pip", "install", "--python", python, *wanted, timeout=INSTALL_SECONDS)
    [packages] = folder.glob("lib/*/site-packages")
    lines = (f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages())
    (packages / "tests.pth").write_text("".join(lines))
    return python


@pytest.fixture(scope="module")
def sdk_2(tmp_path_factory):
    return beside_the_tests_packages(tmp_path_factory.mktemp("sdk2"), "sagemaker<3")


@pytest.fixture(scope="module")
def sdk_3(tmp_path_factory):
    return beside_the_tests_packages(tmp_path_factory.mktemp("sdk3"), "sagemaker-train")


@pytest.fixture
def isolated(training_jobs):
    """Runs a program, checks that it tried no other address, and returns all that it printed."""
    needs_root()
    folder = training_jobs.folder

    def run(python, program, **variables):
        (folder / "main.py").write_text(textwrap.dedent(program))
        printed = succeed(
            *("unshare", "--net", sys.executable, SCRIPTS / "without_network.py", folder),
            *("sh", "-c", 'exec "$0" main.py 2>&1', python),
            cwd=folder,
            timeout=INSTALL_SECONDS,
            HOME=str(folder),
            **{"CUDA_VISIBLE_DEVICES": "", **training_jobs.variables, **variables},
        )
        hosts = set((folder / "addresses").read_text().split())
        assert "127.0.0.1" in hosts
        own = {"localhost", "::1", "None", socket.gethostname(), "algo-1", "algo-2"}
        assert not {host for host in hosts - own if not host.startswith("127.")}
        assert printed.count("SageMaker's training jobs run here") == 1
        return printed

    return run


BOTO3 = """
    import boto3, os, pytest
    early = boto3.client("sts")
    if "RINGFUSE_REPLACE" not in os.environ:
        import ringfuse.jobs
        ringfuse.jobs.activate()
    assert early.get_caller_identity()["Account"] == "000000000000"
    jobs, logs, s3 = map(boto3.client, ["sagemaker", "logs", "s3"])
    arn = jobs.create_training_job(
        TrainingJobName="a",
        HyperParameters={"sagemaker_program": "train.py"},
        ResourceConfig={"InstanceCount": 2},
        OutputDataConfig={"S3OutputPath": "s3://demo/out"},
        Tags=[{"Key": "k", "Value": "v"}],
    )["TrainingJobArn"]
    jobs.get_waiter("training_job_completed_or_stopped").wait(
        TrainingJobName="a", WaiterConfig={"Delay": 0.2}
    )
    s3.head_object(Bucket="demo", Key="out/a/output/model.tar.gz")
    assert jobs.list_tags(ResourceArn=arn)["Tags"] == [{"Key": "k", "Value": "v"}]

    group = {"logGroupName": "/aws/sagemaker/TrainingJobs"}
    first, second = logs.describe_log_streams(**group, logStreamNamePrefix="a/")["logStreams"]
    assert not logs.describe_log_streams(**group, logStreamNamePrefix="ab")["logStreams"]
    assert not logs.get_log_events(**group, **second)["events"]
    events, more = [], {}
    while (page := logs.get_log_events(**group, **first, **more, limit=999))["events"]:
        events, more = events + page["events"], {"nextToken": page["nextForwardToken"]}
    assert [each["message"] for each in events] == open("home/jobs/a/log").read().splitlines()
    time = events[-1]["timestamp"]
    later = logs.get_log_events(**group, **first, startTime=time)["events"]
    assert events != later == [each for each in events if each["timestamp"] == time]

    with pytest.raises(jobs.exceptions.ResourceNotFound):
        jobs.describe_training_job(TrainingJobName="b")
    with pytest.raises(jobs.exceptions.ClientError, match="ValidationException.*InputDataConfig"):
        jobs.create_training_job(
            TrainingJobName="b", OutputDataConfig={"S3OutputPath": "b"}, InputDataConfig="s3://demo"
        )
    for call in jobs.list_endpoints, early.get_session_token, boto3.client("ec2").describe_vpcs:
        with pytest.raises(NotImplementedError, match="only calls to S3"):
            call()
"""


@pytest.mark.quick_only("variable")
@pytest.mark.parametrize(
    "replaced", [{}, {"RINGFUSE_REPLACE": "gloo, SageMaker"}], ids=["call", "variable"]
)
def test_boto3_runs_a_job_and_reads_its_log(isolated, tmp_path, replaced):
    script = """
        import os
        for number in range(2000):
            print(number, "é" * 20)
        open(os.environ["SM_MODEL_DIR"] + "/" + os.environ["SM_CURRENT_HOST"], "w")
    """
    write_files(tmp_path, {"train.py": script})
    isolated(sys.executable, BOTO3, **replaced)


PRESIGNED = """
    import datetime, boto3, pytest, ringfuse.jobs, urllib.request
    from botocore.awsrequest import AWSResponse
    from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
    ringfuse.jobs.activate()
    plain, sts = boto3.client("s3"), boto3.client("sts")
    plain.put_object(Bucket="demo", Key="k", Body=b"kept")
    keys = boto3.Session().get_credentials()
    given = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key, "SessionToken": ""}
    given["Expiration"] = datetime.datetime(2999, 1, 1, tzinfo=datetime.timezone.utc)
    answer = AWSResponse("", 200, {}, None), {"Credentials": given}
    sts.meta.events.register("before-call.sts.AssumeRole", lambda **_: answer)
    role = {"RoleArn": "arn:aws:iam::000000000000:role/r"}
    fetcher = AssumeRoleCredentialFetcher(lambda *_, **__: sts, keys, role["RoleArn"])
    session = boto3.Session()
    session._session._credentials = DeferredRefreshableCredentials(fetcher.fetch_credentials, "")
    url = session.client("s3").generate_presigned_url("get_object", {"Bucket": "demo", "Key": "k"})
    assert urllib.request.urlopen(url).read() == b"kept"
    with pytest.raises(NotImplementedError, match="only calls to S3"):
        sts.assume_role(**role, RoleSessionName="own")
"""


def test_a_presigned_url_may_get_its_credentials_from_a_role(isolated):
    isolated(sys.executable, PRESIGNED)


TRAIN = """
    import os, sys, time
    import ringfuse
    ringfuse.init()
    rows = open(os.environ["SM_CHANNEL_TRAINING"] + "/rows").read()
    print("trained", ringfuse.size(), rows, sys.argv[1:3], os.environ["SM_HOST_COUNT"])
    open(os.environ["SM_MODEL_DIR"] + f"/{ringfuse.rank()}", "w")
    while "--wait" in sys.argv:
        time.sleep(1)
"""
ESTIMATORS = """
    import pytest, sagemaker, ringfuse.jobs
    from sagemaker import debugger
    from sagemaker.pytorch import PyTorch
    from sagemaker.tensorflow import TensorFlow
    ringfuse.jobs.activate()
    with pytest.raises(ValueError, match="no default bucket is configured"):
        sagemaker.Session().default_bucket()
    session = sagemaker.Session(default_bucket="demo")
    assert [each.name for each in session.s3_resource.buckets.all()] == ["demo"]
    data = session.upload_data("rows")
    common = dict(entry_point="train.py", source_dir="src", sagemaker_session=session,
                  instance_count=2, instance_type="ml.g5.xlarge", py_version="py310")

    waiting = PyTorch(**common, role="named", framework_version="2.2.0",
                      hyperparameters={"wait": 1},
                      distribution={"torch_distributed": {"enabled": True}},
                      profiler_config=debugger.ProfilerConfig(system_monitor_interval_millis=500))
    waiting.fit(data, wait=False)
    rule = debugger.ProfilerRule.sagemaker(debugger.rule_configs.CPUBottleneck())
    waiting.update_profiler([rule], system_monitor_interval_millis=100)
    job = waiting.latest_training_job
    assert job.describe()["ProfilerConfig"]["ProfilingIntervalInMilliseconds"] == 100
    assert "CPUBottleneck" in [each["RuleConfigurationName"] for each in job.rule_job_summary()]
    job.stop()

    losses = debugger.CollectionConfig("losses", {"save_interval": "7"})
    hook = debugger.DebuggerHookConfig(collection_configs=[losses])
    first = TensorFlow(**common, role=sagemaker.get_execution_role(), framework_version="2.13",
                       hyperparameters={"lr": 0.5}, distribution={"mpi": {"enabled": True}},
                       rules=[debugger.Rule.sagemaker(debugger.rule_configs.loss_not_decreasing())],
                       debugger_hook_config=hook)
    first.fit(data)
    [used] = first.latest_training_job.describe()["DebugHookConfig"]["CollectionConfigurations"]
    assert used["CollectionParameters"] == {"save_interval": "7"}
    again = TensorFlow.attach(first.latest_training_job.name, session)
    assert (again.model_data, again.instance_count) == (first.model_data, 2)
    assert sagemaker.s3.S3Downloader.list(again.model_data, session)
"""


@pytest.mark.full
def test_the_estimators_of_sdk_2(isolated, sdk_2, tmp_path):
    write_files(tmp_path, {"src/train.py": TRAIN, "rows": "abc"})
    printed = isolated(sdk_2, ESTIMATORS)
    assert printed.count("trained 2 abc ['--lr', '0.5'] 2") == 2


MODEL_TRAINER = """
    import logging, pytest
    logging.basicConfig(level=logging.INFO)
    from sagemaker.core.helper.session_helper import Session, get_execution_role
    from sagemaker.train import ModelTrainer
    from sagemaker.train.configs import Compute, InputData, SourceCode
    from sagemaker.train.distributed import MPI, Torchrun

    def train(distributed=None, hosts=1, **code):
        ModelTrainer(
            training_image="any",
            source_code=SourceCode(source_dir="src", **code),
            compute=Compute(instance_type="ml.c5.xlarge", instance_count=hosts),
            distributed=distributed,
            hyperparameters={"k": {"on": True}},
        ).train([InputData(channel_name="training", data_source="data")])

    assert Session().default_bucket() == "demo"
    assert ":role/" in get_execution_role()
    train(MPI(process_count_per_node=2), 2, entry_script="train.py")
    train(Torchrun(process_count_per_node=1), 2, entry_script="train.py")
    train(command="python train.py own")
    with pytest.raises(Exception, match="only from requirements.txt"):
        train(entry_script="train.py", requirements="train.py")
"""
CONFIG = """
    SchemaVersion: "1.0"
    SageMaker: {PythonSDK: {Modules: {Session: {DefaultS3Bucket: demo}}}}
"""


@pytest.mark.full
def test_the_model_trainer_of_sdk_3_with_no_edit(isolated, sdk_3, tmp_path):
    files = {"src/train.py": TRAIN, "data/rows": "abc", ".config/sagemaker/config.yaml": CONFIG}
    write_files(tmp_path, files)
    printed = isolated(sdk_3, MODEL_TRAINER, RINGFUSE_REPLACE="sagemaker", COLUMNS="300")
    for ranks in 4, 2:
        assert printed.count(f"""trained {ranks} abc ['--k', '{{"on": true}}'] 2""") == ranks
    assert "trained 1 abc ['own'] 1" in printed
    assert "collect telemetry" not in printed


NOTEBOOK = """
    import nbclient, nbformat
    notebook = nbformat.read("in.ipynb", as_version=4)
    nbclient.NotebookClient(notebook).execute()
    nbformat.write(notebook, "out.ipynb")
    print(*(each.get("text", "") for cell in notebook.cells for each in cell.get("outputs", ())))
"""


@pytest.fixture
def run_notebook(isolated, sdk_2, tmp_path):
    """Returns what it printed, and the data of its other outputs."""

    def run(name, script):
        shutil.copy(ROOT / "examples" / name, tmp_path / "in.ipynb")
        shutil.copy(ROOT / "examples" / script, tmp_path)
        printed = isolated(sdk_2, NOTEBOOK, BUCKET="demo")
        cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
        code = [cell for cell in cells if cell.cell_type == "code"]
        assert sum("ringfuse" in cell.source for cell in code) == 1
        return printed, [each.get("data", {}) for cell in code for each in cell.outputs]

    return run


@pytest.mark.full
def test_the_debuggers_notebook(run_notebook):
    printed, data = run_notebook("debugger.ipynb", "fashion_mnist_smdistributed.py")
    assert "test accuracy 0.8" in printed or "test accuracy 0.9" in printed
    assert "LossNotDecreasing: NoIssuesFound" in printed
    assert sum("image/png" in each for each in data) == 2


@pytest.mark.full
def test_the_profilers_notebook(run_notebook, tmp_path):
    printed, data = run_notebook("profiler.ipynb", "fashion_mnist_keras.py")
    cpu, *others = filter(None, (each.get("application/vnd.plotly.v1+json") for each in data))
    assert [line["name"] for line in cpu["data"]] == ["algo-1 total", "algo-2 total"]
    assert {each["data"][0]["type"] for each in others} >= {"heatmap", "bar"}
    assert "Plotting while the job is InProgress" in printed
    assert "LossNotDecreasing: NoIssuesFound" in printed
    page = (tmp_path / "profiler-report.html").read_text()
    assert "2 hosts, 2 ranks" in page
    assert "What is missing" not in page
    assert '"text": "Loss"' in page
    assert "timeline.json" in printed
