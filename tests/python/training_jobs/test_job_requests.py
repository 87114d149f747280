"""Which requests are refused, and how. botocore's model of the API is the oracle for the rest."""

import io
import json
import sys
import tarfile
from pathlib import Path

import botocore.session
import pytest
import yaml

from job_support import channel, tar_of
from jobs import succeed
from ringfuse._cli import main
from ringfuse._job_store import fields, schema
from ringfuse.jobs._api.requests import check_request, read_request

API = botocore.session.get_session().get_service_model("sagemaker")


def compare(kind, shape, where):
    limit = shape.metadata.get("max")
    if isinstance(kind, fields.Fields):
        # A later botocore may have more, which Ringfuse refuses by name.
        assert kind.members.keys() <= shape.members.keys(), where
        assert set(shape.required_members) <= kind.members.keys(), where
        assert set(kind.required) <= set(shape.required_members), where
        for name, member in kind.members.items():
            compare(member, shape.members[name], f"{where}.{name}")
    elif isinstance(kind, (fields.Items, fields.Map)):
        assert kind.most == limit, where
        pairs = (
            {"kind": "member"} if shape.type_name == "list" else {"keys": "key", "values": "value"}
        )
        for ours, theirs in pairs.items():
            compare(getattr(kind, ours), getattr(shape, theirs), where)
    elif isinstance(kind, fields.Text):
        assert kind.longest == limit, where
    elif isinstance(kind, fields.Choice) and shape.type_name == "string":
        assert set(kind.values) <= set(shape.enum), where
    elif isinstance(kind, (fields.Number, fields.Flag)):
        assert (shape.type_name == "boolean") == isinstance(kind, fields.Flag), where


@pytest.mark.parametrize("call", ["Create", "Update"])
def test_the_schema_is_the_apis(call):
    compare(
        getattr(schema, call.upper()), API.operation_model(f"{call}TrainingJob").input_shape, call
    )


def hyper(**values):
    return {"hyperparameters": {f"sagemaker_{key}": value for key, value in values.items()}}


ON = {"enabled": True}
REFUSALS = [
    ({"Hyperparameters": {}}, "Hyperparameters is not a field; the nearest is HyperParameters"),
    ({"MetricDefinitions": []}, "the nearest is AlgorithmSpecification.MetricDefinitions"),
    (
        {"ResourceConfig": {"InstanceCont": 2}},
        "ResourceConfig.InstanceCont is not a field; the nearest is InstanceCount",
    ),
    ({"hosts": 0}, "ResourceConfig.InstanceCount must be a whole number from 1"),
    ({"hosts": True}, "ResourceConfig.InstanceCount must be a whole number"),
    ({"TrainingJobName": "../x"}, "TrainingJobName must be letters and digits"),
    ({"TrainingJobName": "x" * 64}, "TrainingJobName is longer than 63"),
    ({"OutputDataConfig": None}, "OutputDataConfig is required"),
    (
        {"OutputDataConfig": {"S3OutputPath": "gs://b"}},
        "S3OutputPath must be a local path or s3://",
    ),
    ({"OutputDataConfig": {"S3OutputPath": "/dev/null/x"}}, "/dev/null is no folder"),
    ({"AlgorithmSpecification": {"TrainingInputMode": "file"}}, "the nearest is File"),
    (
        {"AlgorithmSpecification": {"MetricDefinitions": [{"Name": "a", "Regex": "("}]}},
        "MetricDefinitions[0].Regex is no regular expression",
    ),
    (
        {"AlgorithmSpecification": {"MetricDefinitions": [{"Name": "a", "Regex": "a"}]}},
        "needs a group",
    ),
    ({"InputDataConfig": [channel("..", ".")]}, "InputDataConfig[0].ChannelName must be"),
    ({"InputDataConfig": [channel("a", ".")] * 2}, "has the ChannelName a twice"),
    ({"InputDataConfig": [channel("a", "missing")]}, "missing, which does not exist"),
    ({"InputDataConfig": [{"ChannelName": "a", "DataSource": {}}]}, "needs either S3DataSource"),
    ({"Environment": {"A B": ""}}, "each key of Environment must be a variable's name"),
    ({"hyperparameters": {"a": '"\\u0000"'}}, "HyperParameters.a has a NUL"),
    ({"hyperparameters": dict.fromkeys(map(str, range(99)), "")}, "more than 100 entries"),
    ({"HyperParameters": {}}, "sagemaker_program is required"),
    (hyper(program="trian.py"), "trian.py, which is not in the code; the nearest is train.py"),
    (hyper(program="../request.json"), "which is not in the code"),
    (hyper(submit_directory="missing"), "missing, which does not exist"),
    (hyper(mpi_enabled="yes"), "sagemaker_mpi_enabled must be true or false"),
    (hyper(mpi_enabled="true", mpi_custom_mpi_options="-x"), "custom_mpi_options ends too soon"),
    (
        hyper(mpi_enabled="true", mpi_num_processes="3", mpi_num_of_processes_per_host="2"),
        "only 2 slots",
    ),
    (
        {"distribution": {"horovod_mpi": ON}},
        "distribution.horovod_mpi is not a field; the nearest is",
    ),
    ({"distribution": {"mpi": {}}}, "distribution.mpi.enabled is required"),
    ({"distribution": "mpi"}, "must be module:function"),
    ({"distribution": {"mirrored": ON}, "hosts": 2}, "mirrored uses one host"),
    (
        {"distribution": {"parameter_server": ON, "multi_worker_mirrored_strategy": ON}},
        "cannot both",
    ),
    ({"distribution": {"instance_groups": ["x"]}}, "x, which is no group"),
    ({"CheckpointConfig": {"S3Uri": "/dev/null", "LocalPath": "/dev/null/"}}, "overlaps its store"),
    (
        {"TensorBoardOutputConfig": {"S3OutputPath": "/dev/null", "LocalPath": "/dev/null"}},
        "the LocalPath for tensorboard, /dev/null, overlaps its store",
    ),
]


@pytest.fixture
def refusal(training_jobs, capsys):
    def refuse(request, *options):
        (path := training_jobs.folder / "request.json").write_text(json.dumps(request))
        assert main(["job", "run", str(path), *options]) == 1
        assert not list(training_jobs.home.glob("jobs/*"))
        assert not (training_jobs.folder / "out").exists()
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize(("fields", "expected"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_bad_request_is_refused_before_anything_starts(training_jobs, refusal, fields, expected):
    assert expected in refusal(training_jobs.request("", **fields))


def test_a_shell_script_saved_on_windows_is_named(training_jobs, refusal):
    request = training_jobs.request({"run.sh": ""})
    (training_jobs.folder / "job-1/run.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    assert "not CRLF" in refusal(request)


@pytest.mark.parametrize(
    ("process", "expected"),
    [
        ("Process('algo-1')", "no Process on one of the cluster's hosts"),
        ("Process(cluster.hosts[0], command='sleep 1')", "must be a list of words"),
    ],
)
def test_a_mistake_in_a_users_strategy_is_named(training_jobs, process, expected):
    own = f"from ringfuse.jobs import *\ndef plan(cluster): return Launch([{process}])"
    training_jobs.run({"train.py": "", "own.py": own}, distribution="own:plan", ending="Failed")
    assert expected in training_jobs.describe()["FailureReason"]


def test_too_few_hosts_are_refused(training_jobs, refusal, tmp_path):
    (tmp_path / "hosts").write_text("localhost\n127.0.0.1 slots=4  # The same one.\n")
    said = refusal(training_jobs.request("", 2), "--hostfile", str(tmp_path / "hosts"))
    assert "InstanceCount is 2, but" in said


ESCAPES = {
    "dots": [("../../escaped", tarfile.REGTYPE, "")],
    "absolute": [("{outside}/escaped", tarfile.REGTYPE, "")],
    "through a link": [("a", tarfile.SYMTYPE, "{outside}"), ("a/escaped", tarfile.REGTYPE, "")],
    "over a link": [("a", tarfile.SYMTYPE, "{outside}/escaped"), ("a", tarfile.REGTYPE, "")],
    "a link left": [("a", tarfile.SYMTYPE, "b/.."), ("b", tarfile.SYMTYPE, ".")],
    "hard link": [("a", tarfile.LNKTYPE, "{outside}/request.json")],
}


@pytest.mark.parametrize("case", ESCAPES)
def test_an_archive_cannot_leave_its_folder(training_jobs, refusal, tmp_path, case):
    with tarfile.open(tmp_path / "code.tar", "w") as tar:
        for name, kind, target in [("train.py", tarfile.REGTYPE, ""), *ESCAPES[case]]:
            info = tarfile.TarInfo(name.format(outside=tmp_path))
            info.type, info.linkname = kind, target.format(outside=tmp_path)
            tar.addfile(info, io.BytesIO())
    assert "cannot be unpacked" in refusal(
        training_jobs.request("", **hyper(submit_directory="code.tar"))
    )
    assert not list(tmp_path.rglob("escaped"))


def test_a_cut_archive_is_named(training_jobs, refusal, tmp_path):
    (tmp_path / "code.tgz").write_bytes(tar_of({"train.py": str(list(range(9999)))})[:-999])
    assert "no intact tar archive" in refusal(
        training_jobs.request("", **hyper(submit_directory="code.tgz"))
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".json", ".JSON", ".yaml"])
def test_files_as_people_save_them_give_the_same_request(training_jobs, tmp_path, suffix, encoding):
    request = training_jobs.request("", 2, {"epochs": 3, "fast": True, "sizes": [1, 2], "who": "é"})
    text = json.dumps(request, indent="\t", ensure_ascii=False)
    if suffix == ".yaml":
        text = "# A comment.\n\n" + yaml.safe_dump(request, allow_unicode=True)
    (path := tmp_path / f"request{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    values = check_request(read_request(path), tmp_path, ())[0].body["HyperParameters"]
    assert values == request["HyperParameters"] | {"epochs": "3", "fast": "true", "sizes": "[1, 2]"}


def test_a_value_stays_what_was_typed(tmp_path):
    typed = ["010", "12:30", "no", "3.10", "2024-01-02", "0x1f", "1_000", "1e-3", "-7", "true", ""]
    lines = "".join(f"  v{index}: {text}\n" for index, text in enumerate(typed))
    (path := tmp_path / "request.yaml").write_text(
        "TrainingJobName: 2024-01-02\nOutputDataConfig: {S3OutputPath: out}\n"
        f"Environment:\n{lines}"
        "HyperParameters: {<<: {a: 1}, a: .5, sagemaker_program: a.py, on: [1e-3, 0.10, no]}"
    )
    body = check_request(read_request(path), tmp_path, ())[0].body
    assert list(body["Environment"].values()) == typed
    expected = {"a": "0.5", "sagemaker_program": "a.py", "on": '[0.001, 0.1, "no"]'}
    assert body["HyperParameters"] == expected


def test_a_file_that_is_no_request_is_named(tmp_path):
    aliases = "".join(f"- &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30))
    for name, text, expected in [
        ("a.json", '{"a": 1,\n}', "not valid JSON.* line [12]"),
        ("a.yaml", "a: !!python/name:os.system", "not valid YAML"),
        ("a.json", '{"a": {"b": 1, "b": 2}}', "the key b is given twice"),
        ("a.yaml", "a: 1\nb: 2\na: 3", "the key a is given twice"),
        ("a.yaml", "", "must be an object"),
        ("a.yaml", " " * (1 << 21), "larger than 1 MiB"),
        (
            "a.yaml",
            f"TrainingJobName: a\nOutputDataConfig: {{}}\nTags:\n- &a0 x\n{aliases}",
            "required",
        ),
        (
            "a.yaml",
            f"Tags:\n- &a0 x\n{aliases}TrainingJobName: a\nOutputDataConfig: {{}}",
            "Tags is longer",
        ),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=expected):
            check_request(read_request(tmp_path / name), tmp_path, ())


def test_what_has_no_effect_is_told_in_a_line(training_jobs):
    request = training_jobs.request("", RoleArn="x", Tags=[], **hyper(mpi_enable="true", other="1"))
    request["ResourceConfig"]["InstanceType"] = "ml.p3.2xlarge"
    assert check_request(request, Path(), ())[1] == [
        "Ignored, since they only mean something on AWS: InstanceType, RoleArn, Tags",
        "sagemaker_mpi_enable has no effect; the nearest is sagemaker_mpi_enabled",
    ]


def test_a_record_of_a_later_format_is_not_misread(training_jobs):
    training_jobs.run("")
    status = training_jobs.home / "jobs/job-1/status.json"
    status.write_text(json.dumps({**json.loads(status.read_text()), "version": 2}))
    assert "needs a later Ringfuse" in training_jobs.command("describe", "job-1").stderr
    assert "the nearest is job-1" in training_jobs.command("logs", "job1").stderr


def test_a_local_job_needs_no_extras(training_jobs, tmp_path):
    absent = dict.fromkeys(["boto3", "botocore", "fsspec", "s3fs", "tensorboard"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    training_jobs.variables["PYTHONPATH"] = str(tmp_path)
    training_jobs.run("", 2, CheckpointConfig={"S3Uri": "kept"})
    refused = training_jobs.submit(
        training_jobs.request("", OutputDataConfig={"S3OutputPath": "s3://a"})
    )
    assert "pip install 'ringfuse[jobs]'" in refused.stderr
    program = (
        "import importlib.metadata as m; print([r for r in m.requires('ringfuse') if ';' not in r])"
    )
    assert not any(
        name in succeed(sys.executable, "-c", program) for name in ("boto", "s3fs", "tensorboard")
    )
