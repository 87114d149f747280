"""Jobs and their store: channels, checkpoints and outputs, on disk and on S3."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from job_support import channel, eventually, reporting, write_files
from jobs import unused_port
from ringfuse._storage import store as _storage
from ringfuse._storage.s3 import S3Store
from s3_server import settings_for


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A URI, and a function that reads what is stored there."""
    if request.param == "disk":
        root = tmp_path / "stored"
        return str(root), lambda: {
            str(path.relative_to(root)): path.read_bytes()
            for path in root.rglob("*")
            if path.is_file()
        }
    s3, prefix = request.getfixturevalue("s3"), f"{tmp_path.name}/"
    return f"s3://demo/{prefix}", lambda: {key: s3.get(prefix + key) for key in s3.keys(prefix)}


def test_a_channel_is_a_folder_a_file_or_a_prefix(training_jobs, s3):
    for key in ("train/a", "train/deep/b c", "train/empty/", "train.csv", "part-1", "part-2"):
        s3.put(f"in/{key}", key.encode() * (key[-1] != "/"))
    s3.put("in/list", json.dumps([{"prefix": "s3://demo/in/part-"}, "2"]))
    channels = [channel(name, f"s3://demo/in/{name}") for name in ("train", "train.csv", "part")]
    channels.append(channel("listed", "s3://demo/in/list", kind="ManifestFile"))
    script = reporting("""
        from pathlib import Path
        os.chdir("/opt/ml/input/data")
        report({str(path): path.read_text() for path in Path().rglob("*") if path.is_file()})
    """)
    training_jobs.run(script, InputDataConfig=channels)
    assert training_jobs.reports() == [
        {
            "train/a": "train/a",
            "train/deep/b c": "train/deep/b c",
            "train.csv/train.csv": "train.csv",
            "part/part-1": "part-1",
            "part/part-2": "part-2",
            "listed/2": "part-2",
        }
    ]


@pytest.mark.parametrize(
    ("uri", "kind", "expected"),
    [
        ("s3://demo/nothing", "S3Prefix", "the channel a has no files at s3://demo/nothing"),
        ("s3://absent/data", "S3Prefix", "cannot list s3://absent/data"),
        ("s3://demo/manifest", "ManifestFile", "leads out of its folder"),
    ],
)
def test_a_bad_channel_is_named(training_jobs, s3, uri, kind, expected):
    s3.put("manifest", json.dumps([{"prefix": "s3://demo/"}, "../../manifest"]))
    training_jobs.run("", InputDataConfig=[channel("a", uri, kind=kind)], ending="Failed")
    assert re.match(f"ClientError: .*{expected}", training_jobs.describe()["FailureReason"])


CHURN = """
    import os, shutil, time
    os.chdir("/opt/ml/checkpoints")
    step, end = max(map(int, os.listdir()), default=0), time.monotonic() + 2
    print("from", step)
    while time.monotonic() < end:
        step += 1
        os.mkdir(str(step))
        with open(f"{step}/weights", "wb", buffering=0) as file:
            for _ in range(8):
                file.write(bytes([step % 256]) * 100_000)
        shutil.rmtree(str(step - 1), ignore_errors=True)
    print("to", step)
"""


@pytest.mark.quick_only("disk")
def test_quick_checkpoints_end_with_the_last_one_whole(training_jobs, place):
    uri, stored = place
    last = 0
    for _ in range(2):
        log = training_jobs.run(CHURN, CheckpointConfig={"S3Uri": uri})
        assert f"from {last}\n" in log
        assert "Warning" not in log
        last = int(re.search(r":to (\d+)", log)[1])
        assert stored() == {f"{last}/weights": bytes([last % 256]) * 800_000}


def test_a_file_of_many_parts_is_stored_whole(training_jobs, s3, tmp_path):
    data = os.urandom(1 << 20) * 60 + b"end"
    s3.put("large/in", data)
    output = {"S3OutputPath": "s3://demo/large", "CompressionType": "NONE"}
    script = "import shutil; shutil.copy('/opt/ml/input/data/a/in', '/opt/ml/model')"
    training_jobs.run(
        script, InputDataConfig=[channel("a", "s3://demo/large/in")], OutputDataConfig=output
    )
    assert s3.get("large/job-1/output/model/in") == data
    assert not list(training_jobs.home.glob("jobs/job-1/hosts/*/ml/model"))


def test_folders_are_synced_while_the_job_runs(training_jobs, s3):
    script = """
        import time
        for folder in ("tensorboard", "intermediate"):
            open(f"/opt/ml/output/{folder}/file", "w").close()
        time.sleep(600)
    """
    root = "s3://demo/live"
    training_jobs.start(
        script, 1, {"sagemaker_s3_output": root}, TensorBoardOutputConfig={"S3OutputPath": root}
    )
    eventually(
        lambda: s3.keys("live/job-1/") == ["output/intermediate/file", "tensorboard-output/file"]
    )
    assert training_jobs.describe()["SecondaryStatus"] == "Training"


def test_with_the_store_down_the_outputs_stay_on_disk(training_jobs):
    training_jobs.variables |= settings_for(f"http://127.0.0.1:{unused_port()}") | {
        "AWS_MAX_ATTEMPTS": "1"
    }
    script = "for name in ('model/a', 'output/tensorboard/b'): open(f'../{name}', 'w').write('1')"
    store = {"S3OutputPath": "s3://demo/down"}
    training_jobs.run(
        script, OutputDataConfig=store, TensorBoardOutputConfig=store, ending="Failed"
    )
    ended = training_jobs.describe()
    assert "ModelArtifacts" not in ended
    hosts = re.search(r"files are in (\S+)\)", ended["FailureReason"])[1]
    assert all(
        os.path.exists(f"{hosts}/algo-1/ml/{n}") for n in ("model/a", "output/tensorboard/b")
    )


LINKING = """
    import os
    os.chdir("/opt/ml")
    os.mkdir("model/real")
    for name in ("checkpoints/9", "model/real/a"):
        open(name, "w").write(name)
    for name in ("checkpoints/latest", "model/best"):
        os.symlink("/opt/ml/checkpoints/9", name)
    os.symlink("/opt/ml/model/real", "model/alias")
    os.symlink("loop", "checkpoints/loop")
"""


def test_what_a_link_leads_to_is_stored(training_jobs, tmp_path):
    def files_in(folder):
        paths = filter(os.path.isfile, (tmp_path / folder).rglob("*"))
        return {str(path.relative_to(tmp_path / folder)): path.read_text() for path in paths}

    model = {"best": "checkpoints/9", "real/a": "model/real/a"}
    training_jobs.run(LINKING, CheckpointConfig={"S3Uri": "kept"})
    assert training_jobs.stored() == model
    assert files_in("kept") == dict.fromkeys(("9", "latest"), "checkpoints/9")

    plain = {"S3OutputPath": "plain", "CompressionType": "NONE"}
    training_jobs.run(LINKING, CheckpointConfig={"S3Uri": "other"}, OutputDataConfig=plain)
    assert files_in("plain/job-2/output/model") == {**model, "alias/a": "model/real/a"}


def test_tidying_spares_a_clash_and_a_mounted_folder(training_jobs, tmp_path):
    mounted = write_files(tmp_path / "mounted", {"logs/mine": ""})
    source = {"FileSystemDataSource": {"DirectoryPath": str(mounted)}}
    training_jobs.run(
        "import os; open('/opt/ml/model/same', 'w').write(os.environ['SM_CURRENT_HOST'])",
        2,
        InputDataConfig=[{"ChannelName": "a", "DataSource": source}],
        CheckpointConfig={"S3Uri": "kept", "LocalPath": "/opt/ml/model"},
        TensorBoardOutputConfig={"S3OutputPath": "tb", "LocalPath": "/opt/ml/input/data/a/logs"},
    )
    assert (training_jobs.home / "jobs/job-1/hosts/algo-2/ml/model/same").read_text() == "algo-2"
    assert (mounted / "logs/mine").exists()


def test_a_long_failure_leaves_room_for_where_the_outputs_are(training_jobs, tmp_path):
    in_the_way = tmp_path / "out/job-1/output/model.tar.gz"
    script = f"import os; os.makedirs('{in_the_way}'); raise ValueError('x' * 2000)"
    training_jobs.run(script, ending="Failed")
    reason = training_jobs.describe()["FailureReason"]
    assert "ValueError: xxx" in reason
    assert f"files are in {training_jobs.home}/jobs/job-1/hosts)" in reason


def test_a_relative_path_is_not_taken_for_a_bucket(monkeypatch):
    monkeypatch.setattr(_storage, "_s3_store", lambda _: pytest.fail("it asked S3"))
    with pytest.raises(ValueError, match="'run/file' is neither"):
        _storage.Store().exists("run/file")


def test_an_old_s3fs_is_named(monkeypatch):
    monkeypatch.setattr("s3fs.__version__", "0.4.2")
    with pytest.raises(ImportError, match=r"s3fs 0\.4\.2 is too old.*ringfuse\[jobs\]"):
        S3Store(None)


def test_a_file_that_is_being_replaced_is_read_as_one_version(tmp_path):
    store, path, versions = _storage.Store(), str(tmp_path / "file"), [b"a" * 10, b"b" * 20]
    store.write(path, versions[:1])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [store.write(path, [each]) for each in versions * 500])
        while not writing.done():
            assert store.read_at_once(path) in versions
