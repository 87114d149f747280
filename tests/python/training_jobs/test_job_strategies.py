"""Strategies, on logical hosts and on test hosts that share no files.

TensorFlow's servers and torch's store listen on every interface, so these run in a test host.
"""

import os

import pytest
import yaml

from job_support import MPI, Jobs, channel, reporting, write_files
from jobs import INSTALL_SECONDS, ROOT, succeed
from namespaces import NAME, SSH, TESTHOSTS

pytestmark = pytest.mark.usefixtures("launch")

ON = {"enabled": True}
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": ""}


def _jobs(tmp_path, machines):
    folder = tmp_path / "private"
    folder.mkdir()
    # Each other host sees a folder of its own where this one has the job's files.
    hide = f'"mkdir -p {tmp_path}/$host && mount --bind {tmp_path}/$host {folder} &&"'
    ssh = SSH.replace("cd / &&", "host=$1; shift; cd / &&").replace('"$@"', f'"$host" {hide} "$@"')
    write_files(tmp_path, {"ssh": ssh, "scontrol": '#!/bin/sh\necho "$3" | tr , "\\n"\n'})
    for program in ("ssh", "scontrol"):
        (tmp_path / program).chmod(0o755)
    (tmp_path / "hosts").write_text("\n".join(machines))
    options = ["--hostfile", tmp_path / "hosts"] if machines else []
    path = f"{tmp_path}:{os.environ['PATH']}"
    return Jobs(folder, [TESTHOSTS, "host1"], options, **NAME, **QUIET, PATH=path)


@pytest.fixture
def logical(tmp_path):
    yield (jobs := _jobs(tmp_path, []))
    jobs.close()


@pytest.fixture
def real(tmp_path):
    yield (jobs := _jobs(tmp_path, ["host2", "host1"]))
    jobs.close()


EVERYTHING = reporting("""
    import socket, ringfuse as rf
    rf.init()
    host = os.environ["SM_CURRENT_HOST"]
    if rf.local_rank() == 0:
        for folder in ("model", "checkpoints"):
            open(f"/opt/ml/{folder}/{host}", "w").write(open("/opt/ml/checkpoints/old").read())
    network = socket.gethostbyname(host), os.environ["SM_NETWORK_INTERFACE_NAME"]
    files = os.listdir("/opt/ml/input/data/a"), os.path.exists(sys.argv[2])
    report([socket.gethostname(), *network, *files, rf.size(), rf.local_size()])
""")


@pytest.mark.quick_only("slurm")
@pytest.mark.parametrize("slurm", [False, True], ids=["hostfile", "slurm"])
def test_real_hosts_need_no_shared_files(real, slurm):
    if slurm:
        real.options, real.variables["SLURM_JOB_NODELIST"] = [], "host2,host1,host3"
    write_files(real.folder, {"data/x": "", "data/y": "", "kept/old": "restored"})
    real.run(
        EVERYTHING,
        2,
        {"probe": str(real.folder / "data")},
        distribution={"mpi": {**ON, "processes_per_host": 2}},
        InputDataConfig=[channel("a", "data", sharded=True, InputMode="FastFile")],
        CheckpointConfig={"S3Uri": "kept"},
    )
    remote, local = (
        ["host2", "10.77.0.2", "eth0", ["x"], False],
        ["host1", "10.77.0.1", "eth0", ["y"], True],
    )
    assert real.reports() == [[*each, 4, 2] for each in (remote, remote, local, local)]
    assert real.stored() == {"algo-1": "restored", "algo-2": "restored"}
    assert sorted(os.listdir(real.folder / "kept")) == ["algo-1", "algo-2", "old"]


def test_a_host_that_cannot_be_reached_is_named(real, tmp_path):
    (tmp_path / "hosts").write_text("host1\nhost9\n")
    real.run("", 2, ending="Failed")
    assert "host9" in real.describe()["FailureReason"]


def test_torch_finds_its_peers_as_under_torchrun(real):
    script = reporting("""
        import torch, torch.distributed as dist, horovod.torch as hvd
        dist.init_process_group("gloo")
        hvd.init()
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        local_rank = os.environ["LOCAL_RANK"]
        report([total.item(), hvd.size(), dist.is_torchelastic_launched(), local_rank])
        dist.destroy_process_group()
    """)
    real.run(script, 2, distribution={"torch_distributed": ON})
    assert real.reports() == [[3, 2, True, "0"]] * 2


TF_CONFIG = reporting("report(json.loads(os.environ.get('TF_CONFIG', 'null')))")


def test_tf_config_gives_each_host_its_task(logical):
    logical.run(TF_CONFIG, 3, distribution={"multi_worker_mirrored_strategy": ON})
    configs = logical.reports()
    assert [each["task"] for each in configs] == [{"index": i, "type": "worker"} for i in range(3)]
    assert len({endpoint for each in configs for endpoint in each["cluster"]["worker"]}) == 3

    logical.run(TF_CONFIG, 1, distribution={"parameter_server": ON})
    assert logical.reports() == [None]


COUNTS = reporting("""
    import tensorflow as tf, ringfuse.tensorflow
    strategy = ringfuse.tensorflow.strategy()
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
    count = lambda: total.assign_add(tf.constant(1.0))
    step = tf.function(lambda: strategy.run(count))
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        tf.distribute.coordinator.ClusterCoordinator(strategy).schedule(step).fetch()
    else:
        step()
    config = json.loads(os.environ.get("TF_CONFIG", "{}"))
    report([type(strategy).__name__, float(total.numpy()), config])
""")


def listening_in(jobs):
    return succeed(TESTHOSTS, "host1", "ss", "-Hltn", **jobs.variables)


def test_parameter_servers_serve_and_end_with_the_job(logical):
    logical.run(COUNTS, 2, distribution={"parameter_server": ON})
    [[kind, total, config]] = logical.reports()
    assert (kind, total, config["task"]["type"]) == ("ParameterServerStrategyV2", 1, "chief")
    assert {task: len(at) for task, at in config["cluster"].items()} == {
        "chief": 1,
        "ps": 2,
        "worker": 1,
    }
    assert listening_in(logical) == ""


@pytest.mark.full
def test_parameter_servers_end_when_a_worker_fails(logical):
    script = """
        import json, os, socket, time
        config = json.loads(os.environ["TF_CONFIG"])
        host, port = config["cluster"]["ps"][1].split(":")
        while config["task"]["type"] == "chief" or socket.socket().connect_ex((host, int(port))):
            time.sleep(0.1)
        raise RuntimeError("the worker's")
    """
    logical.run(script, 2, distribution={"parameter_server": ON}, ending="Failed")
    assert "RuntimeError: the worker's" in logical.describe()["FailureReason"]
    assert listening_in(logical) == ""


FIT = reporting("""
    import contextlib, numpy as np, tensorflow as tf, ringfuse.tensorflow
    strategy = ringfuse.tensorflow.strategy()
    x = np.random.default_rng(0).integers(0, 9, (48, 4), np.uint8)
    data = tf.data.Dataset.from_tensor_slices(({"x": x}, x.sum(1) / 9)).batch(8)

    def train(scope):
        with scope:
            inputs = tf.keras.Input([4], name="x")
            start = tf.keras.initializers.Constant(0.1)
            outputs = tf.keras.layers.Dense(1, kernel_initializer=start)(inputs)
            model = tf.keras.Model({"x": inputs}, outputs)
            model.compile(tf.keras.optimizers.SGD(0.003, 0.9), "mse", metrics=["mae"])
        losses = model.fit(data, epochs=2, verbose=0, shuffle=False).history["loss"]
        weights = np.concatenate(model.get_weights(), None).tolist()
        return [*weights, *losses, *model.evaluate(data, verbose=0)]

    report([train(strategy.scope()), train(contextlib.nullcontext())])
""")


@pytest.mark.full
def test_keras_3_on_several_workers_reaches_one_processs_weights_and_metrics(logical):
    logical.run(FIT, 2, distribution={"multi_worker_mirrored_strategy": ON})
    [first, alone], [second, _] = logical.reports()
    assert first == second == pytest.approx(alone, rel=1e-4)


@pytest.mark.full
def test_keras_3_is_refused_under_parameter_servers_before_it_trains(logical):
    logical.run(FIT, 2, distribution={"parameter_server": ON}, ending="Failed")
    assert "Use tf-keras" in logical.describe()["FailureReason"]


def test_mirrored_splits_the_cpu(logical):
    logical.run(COUNTS, distribution={"mirrored": {**ON, "devices": 2}})
    assert logical.reports() == [["MirroredStrategy", 2, {}]]


OWN = """
    from ringfuse.jobs import Launch, Process

    def twice(cluster):
        hosts = [host for host in cluster.hosts for _ in range(cluster.settings["times"])]
        processes = [Process(host, {"RANK": rank}) for rank, host in enumerate(hosts)]
        return Launch(processes, servers=[Process(hosts[0], command=["sleep", "600"])])
"""


def test_a_user_can_plug_in_a_strategy(logical):
    files = {"train.py": reporting("report(os.environ['RANK'])"), "mine.py": OWN}
    logical.run(files, 2, {"sagemaker_times": "2"}, distribution="mine:twice")
    assert logical.reports() == ["0", "1", "2", "3"]
    logical.run(files, distribution="mine:twice", ending="Failed")
    assert (
        "the strategy mine:twice failed: KeyError('times')" in logical.describe()["FailureReason"]
    )


def test_groups_outside_the_distribution_run_alone(logical):
    script = reporting("""
        import ringfuse as rf
        rf.init()
        report([rf.size(), os.environ["SM_CURRENT_INSTANCE_GROUP"], os.environ["SM_CHANNELS"]])
    """)
    groups = [{"InstanceGroupName": name, "InstanceCount": len(name)} for name in ("a", "bb")]
    data = channel("data", "job-1")
    data["DataSource"]["S3DataSource"]["InstanceGroupNames"] = ["a"]
    logical.run(
        script,
        distribution={**MPI, "instance_groups": ["bb"]},
        ResourceConfig={"InstanceGroups": groups},
        InputDataConfig=[data],
    )
    assert logical.reports() == [[1, "a", '["data"]'], [2, "bb", "[]"], [2, "bb", "[]"]]


def test_logical_hosts_divide_the_gpus(logical):
    logical.variables["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    names = "CUDA_VISIBLE_DEVICES", "SM_NUM_GPUS", "OMPI_COMM_WORLD_LOCAL_RANK"
    logical.run(reporting(f"report([os.environ[name] for name in {names}])"), 2, distribution=MPI)
    assert logical.reports() == [[gpus, "2", rank] for gpus in ("4,5", "6,7") for rank in "01"]


EXAMPLES = {
    "parameter_server": ("strategies", {"parameter_server": ON}),
    "multi_worker": ("strategies", {"multi_worker_mirrored_strategy": ON}),
    "mirrored": ("strategies", {"mirrored": {**ON, "devices": 2}}),
    "horovod": ("horovod", MPI),
    "ddp": ("ddp", {"torch_distributed": ON}),
    "smdistributed": ("smdistributed", {"smdistributed": {"dataparallel": ON}}),
}


@pytest.mark.full
@pytest.mark.parametrize("hosts", ["logical", "real"])
@pytest.mark.parametrize("case", EXAMPLES)
def test_the_examples_train(request, hosts, case):
    jobs, (script, distribution) = request.getfixturevalue(hosts), EXAMPLES[case]
    job = yaml.safe_load((ROOT / "examples/fashion_mnist_job.yaml").read_text())
    job["HyperParameters"]["sagemaker_program"] = str(ROOT / f"examples/fashion_mnist_{script}.py")
    job["distribution"] = distribution
    job["ResourceConfig"]["InstanceCount"] = 1 if case == "mirrored" else 2
    job["OutputDataConfig"] = job["TensorBoardOutputConfig"] = {"S3OutputPath": "out"}
    ended = jobs.submit(job, timeout=INSTALL_SECONDS)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    [accuracy] = jobs.describe()["FinalMetricDataList"]
    print(case, hosts, accuracy["Value"])
    assert accuracy["Value"] >= 0.85
