"""Script mode: what a training job's script is given, and what becomes of what it writes."""

import gzip
import json
import os
import struct
import sys
import zipfile

import pytest

from job_support import MPI, channel, reporting, tar_of, write_files
from jobs import needs_root

AWKWARD = 'two words; $HOME "x"'
ARGUMENTS = reporting("report(sys.argv[1:])")


@pytest.mark.quick_only("train.sh")
@pytest.mark.parametrize("program", ["train.py", "train.sh", "plain"])
def test_an_awkward_value_is_one_argument_on_every_rank(training_jobs, program):
    files = {program: 'python train.py "$@"\n', "train.py": ARGUMENTS}
    values = {"note": AWKWARD, "quoted": json.dumps(AWKWARD), "u": "é\n`id`"}
    mpi = {"mpi": {"enabled": True, "processes_per_host": 2}}
    training_jobs.run(files, 2, values, distribution=mpi)
    assert (
        training_jobs.reports() == [["--note", AWKWARD, "--quoted", AWKWARD, "-u", "é\n`id`"]] * 4
    )


def test_values_become_arguments_as_the_toolkit_makes_them(training_jobs):
    cases = {
        "a": ("true", "True"),
        "big": ("False", "False"),
        "list": ('[1, "x"]', "[1, 'x']"),
        "map": ('{"b": 2, "a": 1}', "a=1,b=2"),
        "none": ("null", ""),
        "rate": ("1.10", "1.1"),
        "x=y": ("", ""),
    }
    reserved = {"sagemaker_anything": "1", "_tuning_objective_metric": "loss"}
    training_jobs.run(ARGUMENTS, 1, {key: sent for key, (sent, _) in cases.items()} | reserved)
    [words] = training_jobs.reports()
    assert words[::2] == ["-a", *(f"--{key}" for key in list(cases)[1:])]
    assert words[1::2] == [seen for _, seen in cases.values()]


@pytest.mark.quick_only("quoted")
@pytest.mark.parametrize("quote", [str, json.dumps], ids=["plain", "quoted"])
def test_plain_and_quoted_values_give_the_same_job(training_jobs, quote):
    script = reporting("import ringfuse as rf; rf.init(); report([rf.size(), *sys.argv[1:]])")
    values = {
        "sagemaker_mpi_enabled": "True",
        "sagemaker_parameter_server_enabled": "False",
        "sagemaker_mpi_num_of_processes_per_host": "2",
        "epochs": "3",
    }
    request = training_jobs.request(script, 2, values)
    request["HyperParameters"] = {k: quote(v) for k, v in request["HyperParameters"].items()}
    assert training_jobs.submit(request).returncode == 0
    assert training_jobs.reports() == [[4, "--epochs", "3"]] * 4


SURROUNDINGS = reporting("""
    import glob, socket
    base = os.environ["SM_INPUT_CONFIG_DIR"]
    config = {os.path.basename(p): json.load(open(p)) for p in glob.glob(f"{base}/*")}
    open(sys.argv[2] + "/" + os.environ["SM_CURRENT_HOST"], "w").close()
    report([dict(os.environ), config, os.getcwd(), os.listdir("/opt")])
""")


def test_each_host_has_its_variables_and_config_files(training_jobs, tmp_path):
    data = write_files(tmp_path / "data", {"a": ""})
    training_jobs.run(
        SURROUNDINGS,
        2,
        {"dir": "/opt/ml/model", "my-size": "3"},
        distribution=MPI,
        InputDataConfig=[channel("train", data, ContentType="text/csv")],
        CheckpointConfig={"S3Uri": "checkpoints"},
        Environment={"MINE": AWKWARD},
    )
    assert sorted(training_jobs.stored()) == ["algo-1", "algo-2"]
    for host, (variables, config, folder, opt) in zip(
        ("algo-1", "algo-2"), training_jobs.reports()
    ):
        expected = {
            "SM_CURRENT_HOST": host,
            "SM_HOSTS": '["algo-1","algo-2"]',
            "SM_MODEL_DIR": "/opt/ml/model",
            "SM_CHANNELS": '["train"]',
            "SM_CHANNEL_TRAIN": "/opt/ml/input/data/train",
            "SM_HPS": '{"dir":"/opt/ml/model","my-size":3}',
            "SM_HP_MY-SIZE": "3",
            "SM_USER_ARGS": '["--dir","/opt/ml/model","--my-size","3"]',
            "SM_FRAMEWORK_PARAMS": '{"sagemaker_mpi_enabled":true}',
            "SM_NETWORK_INTERFACE_NAME": "lo",
            "SM_MODULE_NAME": "train",
            "SM_IS_HETERO": "false",
            "SM_LOG_LEVEL": "20",
            "TRAINING_JOB_NAME": training_jobs.name,
            "MINE": AWKWARD,
        }
        assert {name: variables.get(name) for name in expected} == expected
        assert json.loads(variables["SM_TRAINING_ENV"])["is_master"] == (host == "algo-1")
        assert json.loads(variables["SM_RESOURCE_CONFIG"]) == config["resourceconfig.json"]
        assert config["resourceconfig.json"]["current_host"] == host
        assert config["hyperparameters.json"]["my-size"] == "3"
        assert config["checkpointconfig.json"]["LocalPath"] == "/opt/ml/checkpoints"
        assert config["inputdataconfig.json"]["train"] == {
            "TrainingInputMode": "File",
            "S3DistributionType": "FullyReplicated",
            "RecordWrapperType": "None",
            "ContentType": "text/csv",
        }
        assert folder == "/opt/ml/code"
        assert set(opt) == {*os.listdir("/opt"), "ml"}


def test_a_user_who_is_not_root_has_opt_ml_too(training_jobs):
    needs_root()
    training_jobs.prefix = ["unshare", "--map-user=1000", "--map-group=1000"]
    script = reporting("""
        import socket, ringfuse as rf
        rf.init()
        ranks = int(rf.allreduce(1, op=rf.Sum))
        report([os.getuid(), os.getcwd(), socket.gethostbyname("algo-2"), ranks])
    """)
    training_jobs.run(script, 2, distribution=MPI)
    assert training_jobs.reports() == [[1000, "/opt/ml/code", "127.0.0.1", 2]] * 2


def test_without_a_namespace_the_requests_paths_move(training_jobs):
    needs_root()
    # Root with no capabilities may neither mount nor map itself into a user namespace.
    training_jobs.prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    environment = {"A": "x=/opt/ml/y", "B": "/opt/mlflow /my/opt/ml"}
    log = training_jobs.run(SURROUNDINGS, 2, {"dir": "/opt/ml/model"}, Environment=environment)
    assert log.count("Warning: no mount namespace on algo-1, algo-2") == 1
    assert sorted(training_jobs.stored()) == ["algo-1", "algo-2"]
    variables, _, folder, _ = training_jobs.reports()[1]
    base = training_jobs.home / "jobs/job-1/hosts/algo-2/ml"
    assert (folder, variables["A"], variables["B"]) == (
        f"{base}/code",
        f"x={base}/y",
        environment["B"],
    )


READING = reporting("""
    from pathlib import Path
    data = Path("/opt/ml/input/data")
    def read(folder):
        return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    report({each.name: read(each.resolve()) for each in data.iterdir()})
    (data / "all/a").write_text("changed")
""")


def test_channels_are_replicated_or_sharded(training_jobs, tmp_path):
    files = {"a": "1", "b": "2", "deep/c": "3"}
    data = write_files(tmp_path / "data", files)
    (tmp_path / "manifest").write_text(json.dumps([{"prefix": "data"}, "deep/c"]), "utf-8-sig")
    mounted = {"FileSystemDataSource": {"DirectoryPath": str(data / "deep")}}
    channels = [
        channel("all", "data"),
        channel("shard", data, sharded=True),
        channel("linked", f"file://{data}", InputMode="FastFile"),
        channel("one", data / "b"),
        channel("listed", "manifest", kind="ManifestFile"),
        {"ChannelName": "mounted", "DataSource": mounted},
    ]
    training_jobs.run(READING, 2, InputDataConfig=channels)
    shared = {
        "all": files,
        "linked": files,
        "one": {"b": "2"},
        "listed": {"deep/c": "3"},
        "mounted": {"c": "3"},
    }
    shards = [{"a": "1", "deep/c": "3"}, {"b": "2"}]
    assert training_jobs.reports() == [{**shared, "shard": shard} for shard in shards]
    assert {name: (data / name).read_text() for name in files} == files


@pytest.mark.parametrize("mode", ["File", "FastFile"])
def test_a_file_that_a_manifest_lacks_is_named(training_jobs, tmp_path, mode):
    (tmp_path / "list").write_text(json.dumps([{"prefix": "."}, "absent"]))
    listed = channel("a", "list", kind="ManifestFile", InputMode=mode)
    training_jobs.run("", InputDataConfig=[listed], ending="Failed")
    assert f"{tmp_path}/absent" in training_jobs.describe()["FailureReason"]


def test_a_pipe_streams_each_epoch(training_jobs, tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in {"a": b"hello", "b": b"x" * 100_000}.items():
        (tmp_path / "data" / name).write_bytes(gzip.compress(text))
    script = reporting("""
        open("/opt/ml/input/data/train_0", "rb").read(1)
        report([open(f"/opt/ml/input/data/train_{i}", "rb").read().hex() for i in (1, 2)])
    """)
    options = {"InputMode": "Pipe", "CompressionType": "Gzip", "RecordWrapperType": "RecordIO"}
    training_jobs.run(script, InputDataConfig=[channel("train", "data", **options)])
    magic = bytes.fromhex("0a23d7ce")
    records = [magic, struct.pack("<I", 5), b"hello\0\0\0", magic, struct.pack("<I", 100_000)]
    assert training_jobs.reports() == [[(b"".join(records) + b"x" * 100_000).hex()] * 2]

    (tmp_path / "data/b").write_text("not gzip")
    training_jobs.run(
        script, InputDataConfig=[channel("train", "data", **options)], ending="Failed"
    )
    assert "the pipe train on algo-1 failed" in training_jobs.describe()["FailureReason"]


def test_code_comes_from_a_file_a_tarball_or_a_command(training_jobs, tmp_path):
    script = reporting("report(sorted(os.listdir()))")
    (tmp_path / "code.tar.gz").write_bytes(tar_of({"./src/a.py": script, "b.txt": ""}))
    write_files(tmp_path, {"lone.py": script, "library/x.py": ""})
    for values, algorithm, expected in [
        ({"program": "src/a.py", "submit_directory": "code.tar.gz"}, {}, ["b.txt", "src"]),
        ({"program": "lone.py", "dependencies": '["library"]'}, {}, ["library", "lone.py"]),
        (
            {},
            {"ContainerEntrypoint": ["python"], "ContainerArguments": [f"{tmp_path}/lone.py"]},
            [],
        ),
    ]:
        request = training_jobs.request("", AlgorithmSpecification=algorithm)
        request["HyperParameters"] = {f"sagemaker_{key}": value for key, value in values.items()}
        assert training_jobs.submit(request).returncode == 0
        assert training_jobs.reports() == [expected]


def test_the_jobs_own_folders_are_no_part_of_its_code(training_jobs, tmp_path):
    write_files(
        tmp_path, {"a.py": reporting("report(os.listdir())"), ".venv/pyvenv.cfg": "", "out/x": ""}
    )
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "itself").symlink_to("itself")
    values = {"sagemaker_program": "a.py", "sagemaker_submit_directory": "."}
    training_jobs.run("", 1, values)
    assert sorted(*training_jobs.reports()) == ["a.py", "home", "job-1", "request.json"]


def test_a_relative_pythonpath_starts_where_the_job_was_started(training_jobs, tmp_path):
    write_files(tmp_path, {"library/mine.py": "VALUE = 7"})
    training_jobs.variables["PYTHONPATH"] = "library"
    request = training_jobs.request("import mine; print(mine.VALUE)")
    assert "<stdout>:7" in training_jobs.submit(request, cwd=tmp_path).stdout


def test_requirements_go_into_the_jobs_own_environment(training_jobs, tmp_path):
    wheel = tmp_path / "only_here-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_here.py", "VALUE = 7")
        archive.writestr(
            "only_here-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1\n"
        )
        archive.writestr(
            "only_here-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
        )
        archive.writestr("only_here-1.dist-info/RECORD", "")
    script = reporting("import horovod, only_here; report([only_here.VALUE, sys.prefix])")
    files = {"train.py": script, "requirements.txt": f"--no-index\nnumpy\n{wheel}\n"}
    training_jobs.run(files, 2)
    first, second = training_jobs.reports()
    assert first == second
    assert first[0] == 7
    assert first[1] != sys.prefix
    with pytest.raises(ImportError):
        __import__("only_here")

    training_jobs.run({**files, "requirements.txt": "--no-index\nno-such-thing\n"}, ending="Failed")
    assert "no-such-thing" in training_jobs.describe()["FailureReason"]


WRITING = """
    import os
    host = os.environ["SM_CURRENT_HOST"]
    os.makedirs("/opt/ml/model/parts")
    for name in (f"parts/{host}", "same"):
        open(f"/opt/ml/model/{name}", "w").write(host)
"""


def test_the_hosts_models_are_merged_and_a_clash_loses_nothing(training_jobs):
    log = training_jobs.run(WRITING, 2)
    merged = {"parts/algo-1": "algo-1", "parts/algo-2": "algo-2", "same": "algo-1"}
    assert training_jobs.stored() == merged
    assert (
        training_jobs.folder / log.partition("keeps its own in ")[2].split()[0] / "same"
    ).read_text() == "algo-2"

    training_jobs.run(
        WRITING, 2, OutputDataConfig={"S3OutputPath": "plain", "CompressionType": "NONE"}
    )
    model = training_jobs.folder / "plain/job-2/output/model"
    assert training_jobs.describe()["ModelArtifacts"] == {"S3ModelArtifacts": str(model)}
    assert {name: (model / name).read_text() for name in merged} == merged


def test_metrics_come_from_the_log(training_jobs):
    script = """
        import sys, time
        print("loss=1.0\\rloss=0.5\\nloss=nan\\nloss=oops")
        sys.stderr.write("acc 0."); time.sleep(0.7); sys.stderr.write("75")
    """
    patterns = {"loss": r"^loss=(\S+)", "acc": r"algo-1\]<stderr>:acc (.*)", "unseen": "x(y)"}
    definitions = [{"Name": name, "Regex": regex} for name, regex in patterns.items()]
    training_jobs.run(script, AlgorithmSpecification={"MetricDefinitions": definitions})
    found = training_jobs.describe()["FinalMetricDataList"]
    assert {each["MetricName"]: each["Value"] for each in found} == {"loss": 0.5, "acc": 0.75}
