"""What a job must leave alone, and what it must keep: others' outputs, inputs, modes and keys."""

import os
import re
import stat

import psutil
import pytest

import ringfuse.jobs
from failing_stores import cutting_proxy
from job_support import channel, reporting, untar, write_files
from jobs import needs_root
from ringfuse._storage.store import Store
from ringfuse.jobs._controller.host_access import HostAccess
from s3_server import settings_for

WRITES_MODEL = "import sys; open('/opt/ml/model/m', 'w').write(sys.argv[2])"


@pytest.mark.quick_only("disk")
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_name_that_the_store_knows_is_refused_in_any_home(
    training_jobs, request, tmp_path, where
):
    s3 = request.getfixturevalue("s3") if where == "s3" else None
    root = f"s3://demo/{tmp_path.name}" if s3 else str(tmp_path / "out")
    fields = {
        "OutputDataConfig": {"S3OutputPath": root},
        "CheckpointConfig": {"S3Uri": f"{root}/job-1/checkpoints"},
    }
    Store().write(f"{root}/job-1/checkpoints/state", [b"1"])
    training_jobs.run(WRITES_MODEL, 1, {"text": "first"}, **fields)
    again = training_jobs.request(WRITES_MODEL, 1, {"text": "second"}, **fields)
    training_jobs.variables["RINGFUSE_HOME"] = str(tmp_path / "other")
    refused = training_jobs.submit({**again, "TrainingJobName": "job-1"})
    assert f"another job has written to {root}/job-1/output." in refused.stderr
    assert (refused.stdout, os.listdir(tmp_path / "other/jobs")) == ("", [])
    assert untar(Store().read_at_once(f"{root}/job-1/output/model.tar.gz")) == {"m": "first"}
    assert training_jobs.submit(again).returncode == 0


def test_outputs_below_the_checkpoints_hold_the_name_too(training_jobs, tmp_path):
    request = training_jobs.request("", CheckpointConfig={"S3Uri": "out"})
    assert training_jobs.submit(request).returncode == 0
    training_jobs.variables["RINGFUSE_HOME"] = str(tmp_path / "other")
    assert "is in use" in training_jobs.submit(request).stderr


def test_a_running_job_holds_its_name(training_jobs, tmp_path, monkeypatch):
    request = training_jobs.request("import time; time.sleep(600)")
    training_jobs.submit(request, "--detach")
    monkeypatch.setenv("RINGFUSE_HOME", str(tmp_path / "other"))
    estimator = ringfuse.jobs.Estimator(tmp_path / "job-1/train.py", output_path=tmp_path / "out")
    with pytest.raises(ValueError, match="TrainingJobName job-1 is in use"):
        estimator.fit(job_name="job-1")


def mounted(name, folder, mode):
    source = {"DirectoryPath": str(folder), "FileSystemAccessMode": mode}
    return {"ChannelName": name, "DataSource": {"FileSystemDataSource": source}}


@pytest.mark.parametrize("is_root", [True, False])
def test_originals_cannot_be_changed_through_ro_or_fastfile(training_jobs, tmp_path, is_root):
    needs_root()
    training_jobs.prefix = [] if is_root else ["unshare", "--map-user=1000", "--map-group=1000"]
    data = write_files(tmp_path / "the data", {"set/a": "precious", "blob": "linked"}) / "set"
    (data / "b").symlink_to("../blob")
    script = reporting("""
        def attempt(change, *arguments):
            try:
                return bool(change(*arguments)) or True
            except OSError as error:
                return error.strerror
        os.chdir("/opt/ml/input/data")
        os.symlink("/opt/ml/input/data/fast/a", "/opt/ml/model/link")
        report({
            "read": [open(f"{name}/b").read() for name in ("ro", "fast")],
            "refused": [attempt(open, f"{name}/{n}", "w") for name in ("ro", "fast") for n in "ab"]
                + [attempt(os.remove, "ro/a"), attempt(os.chmod, "fast/a", 0)],
            "allowed": [attempt(open, "rw/new", "w"), attempt(open, "copy/a", "w")],
        })
    """)
    channels = [mounted(mode, data, mode) for mode in ("ro", "rw")]
    channels += [channel("fast", data, InputMode="FastFile"), channel("copy", data)]
    training_jobs.run(script, InputDataConfig=channels)
    assert training_jobs.reports() == [
        {"read": ["linked"] * 2, "refused": ["Read-only file system"] * 6, "allowed": [True] * 2}
    ]
    assert {p.name: p.read_text() for p in data.iterdir()} == {
        "a": "precious",
        "b": "linked",
        "new": "",
    }
    assert training_jobs.stored() == {"link": "precious"}


def test_without_a_namespace_fastfile_is_a_copy_and_ro_is_an_error(training_jobs, tmp_path):
    needs_root()
    training_jobs.prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    data = write_files(tmp_path / "data", {"a": "precious"})
    script = "import os; open(os.environ['SM_CHANNEL_IN'] + '/a', 'w')"
    training_jobs.run(script, InputDataConfig=[channel("in", data, InputMode="FastFile")])
    training_jobs.run(script, InputDataConfig=[mounted("in", data, "ro")], ending="Failed")
    assert "cannot be made read-only" in training_jobs.describe()["FailureReason"]
    assert (data / "a").read_text() == "precious"


PRIVATE = """
    import os
    for name, mode in ("private", 0o600), ("program", 0o755), ("closed/a", 0o644):
        for folder in ("checkpoints", "model"):
            if not os.path.exists(path := f"/opt/ml/{folder}/{name}"):
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                open(path, "w").write("x"), os.chmod(path, mode)
            else:
                print("restored", name, oct(os.stat(path).st_mode & 0o777))
"""
RESTORED = [("private", "0o600"), ("program", "0o755"), ("closed/a", "0o600")]


def test_a_private_file_stays_private(training_jobs, tmp_path):
    def modes(folder, names):
        return [stat.S_IMODE((tmp_path / folder / name).stat().st_mode) for name in names]

    training_jobs.run(PRIVATE, CheckpointConfig={"S3Uri": "kept"})
    assert modes("out/job-1/output", ["model.tar.gz"]) == [0o600]
    plain = {"S3OutputPath": "out", "CompressionType": "NONE"}
    log = training_jobs.run(PRIVATE, CheckpointConfig={"S3Uri": "kept"}, OutputDataConfig=plain)
    assert re.findall(r"restored (\S+) (\S+)", log) == RESTORED
    for folder in ("kept", "out/job-2/output/model"):
        assert modes(folder, dict(RESTORED)) == [0o600, 0o755, 0o600]


@pytest.mark.usefixtures("s3")
def test_modes_come_back_from_s3(training_jobs):
    fields = {"CheckpointConfig": {"S3Uri": "s3://demo/modes"}}
    training_jobs.run(PRIVATE, **fields)
    assert re.findall(r"restored (\S+) (\S+)", training_jobs.run(PRIVATE, **fields)) == RESTORED


@pytest.fixture
def moto(training_jobs):
    """SeaweedFS has no KMS."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    training_jobs.variables |= settings_for(endpoint)
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )
    client.create_bucket(Bucket="demo")
    yield client
    server.stop()


def test_all_that_a_job_stores_on_s3_has_its_kms_key(training_jobs, moto):
    script = """
        for name in ("model/m", "checkpoints/c", "output/tensorboard/t"):
            open(f"/opt/ml/{name}", "w").write("x")
        open("/opt/ml/checkpoints/empty", "w")
    """
    training_jobs.run(
        script,
        OutputDataConfig={"S3OutputPath": "s3://demo/out", "KmsKeyId": "my-key"},
        CheckpointConfig={"S3Uri": "s3://demo/kept"},
        TensorBoardOutputConfig={"S3OutputPath": "s3://demo/out"},
    )
    keys = [each["Key"] for each in moto.list_objects_v2(Bucket="demo")["Contents"]]
    used = [moto.head_object(Bucket="demo", Key=key).get("SSEKMSKeyId") for key in keys]
    assert used == ["my-key"] * 5, keys


@pytest.mark.parametrize(
    ("field", "argument"),
    [
        ("EnableNetworkIsolation", "enable_network_isolation"),
        ("EnableInterContainerTrafficEncryption", "encrypt_inter_container_traffic"),
    ],
)
def test_a_protection_that_cannot_be_given_is_refused(training_jobs, tmp_path, field, argument):
    write_files(tmp_path, {"train.py": "", "hosts": "127.0.0.1\n192.0.2.1\n"})
    options = {"instance_count": 2, "hostfile": tmp_path / "hosts", argument: True}
    with pytest.raises(ValueError, match=f"{field} is true, but"):
        ringfuse.jobs.Estimator(tmp_path / "train.py", **options).fit()
    training_jobs.run("", **{field: False})


def test_a_kms_key_for_a_local_path_is_refused(training_jobs, tmp_path):
    write_files(tmp_path, {"train.py": ""})
    with pytest.raises(ValueError, match="KmsKeyId is set, but only S3"):
        ringfuse.jobs.Estimator(tmp_path / "train.py", output_kms_key="my-key").fit()
    assert not list(training_jobs.home.glob("jobs/*"))


def test_a_transfer_that_is_cut_is_tried_again(training_jobs, s3):
    data = os.urandom(1 << 20)
    s3.put("cut/in", data)
    passed, cuts = {False: 0, True: 0}, []

    def should_cut(piece, is_reply):
        passed[is_reply] += len(piece)
        if passed[is_reply] < len(data) // 2 or is_reply in cuts:
            return False
        cuts.append(is_reply)
        return True

    script = "import shutil; shutil.copy('/opt/ml/input/data/a/in', '/opt/ml/model')"
    output = {"S3OutputPath": "s3://demo/cut", "CompressionType": "NONE"}
    with cutting_proxy(s3.settings["AWS_ENDPOINT_URL"], should_cut) as endpoint:
        training_jobs.variables |= settings_for(endpoint)
        inputs = [channel("a", "s3://demo/cut/in")]
        training_jobs.run(script, InputDataConfig=inputs, OutputDataConfig=output)
    assert (cuts, s3.get("cut/job-1/output/model/in")) == ([True, False], data)


def test_a_file_reaches_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    steps, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append(paths), replace(*paths)))
    Store().write(path := f"{tmp_path}/new/file", [b"x"])
    assert steps == [str(tmp_path), steps[1], (steps[1], path), f"{tmp_path}/new"]


LOSES_A_HOST = """
    import os, time, ringfuse
    host = os.environ["SM_CURRENT_HOST"]
    if not os.path.exists(marker := os.environ["MARKER"] + host):
        for path in (marker, f"/opt/ml/model/{host}"):
            open(path, "w").write("first attempt")
        ringfuse.init()
        ringfuse.barrier()
        print("ready", host, os.getppid())
        ringfuse.barrier() if host == "algo-2" else time.sleep(600)
"""


@pytest.mark.quick_only("1")
@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_host_costs_only_its_own_outputs(training_jobs, tmp_path, retries):
    training_jobs.start(
        LOSES_A_HOST,
        2,
        distribution={"mpi": {"enabled": True}},
        Environment={"MARKER": str(tmp_path / "began-")},
        RetryStrategy={"MaximumRetryAttempts": retries} if retries else None,
    )
    training_jobs.await_log("ready", 2)
    psutil.Process(int(re.search(r"ready algo-1 (\d+)", training_jobs.log())[1])).kill()
    ended, hosts = training_jobs.wait(), training_jobs.home / "jobs/job-1/hosts"
    if retries:
        assert ended["TrainingJobStatus"] == "Completed"
        for host in ("algo-1", "algo-2"):
            assert (hosts / f"{host}.attempt-1/ml/model/{host}").read_text() == "first attempt"
            assert f"{hosts}/{host}.attempt-1" in training_jobs.log()
    else:
        assert ended["FailureReason"].startswith("InternalServerError: lost the host algo-1")
        assert training_jobs.stored() == {"algo-2": "first attempt"}
        assert (hosts / "algo-1/ml/model/algo-1").exists()


def test_a_host_reaches_only_its_jobs_paths(tmp_path):
    write_files(tmp_path, {"input": "given", "other": "private", "store/keep": ""})
    (tmp_path / "store/way out").symlink_to(tmp_path)
    access = HostAccess(False, {f"{tmp_path}/input"}, [f"{tmp_path}/store"], None, None)
    assert access.read(f"{tmp_path}/input", 0) == b"given"
    access.create(f"{tmp_path}/store/part", None)
    for path in ("other", "store/../other", "store/way out/other", "store-2/a"):
        for name, arguments in (("read", [0]), ("append", [b"x"]), ("create", [0]), ("remove", [])):
            with pytest.raises(PermissionError, match="this job's"):
                getattr(access, name)(f"{tmp_path}/{path}", *arguments)
        with pytest.raises(PermissionError, match="this job's"):
            access.finish(f"{tmp_path}/store/part", f"{tmp_path}/{path}", None)
    with pytest.raises(PermissionError):
        access.download({"a": f"{tmp_path}/input"}, str(tmp_path), False)
    assert (tmp_path / "other").read_text() == "private"
