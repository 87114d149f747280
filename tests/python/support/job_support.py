"""Real training jobs for tests."""

import io
import itertools
import json
import tarfile
import textwrap
import time

from jobs import RINGFUSE, TIMEOUT, run, succeed

ENDINGS = ("Completed", "Failed", "Stopped")
MPI = {"mpi": {"enabled": True}}


def eventually(condition):
    for _ in range(20 * TIMEOUT):
        if value := condition():
            return value
        time.sleep(0.05)
    raise AssertionError("it never happened")


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    return packed.getvalue()


def untar(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r|gz") as tar:
        return {each.name: tar.extractfile(each).read().decode() for each in tar if each.isfile()}


def channel(name, uri, sharded=False, kind="S3Prefix", **more):
    how = "ShardedByS3Key" if sharded else "FullyReplicated"
    source = {"S3DataType": kind, "S3Uri": str(uri), "S3DataDistributionType": how}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, **more}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


class Jobs:
    """Runs jobs through the command line, with their records and outputs in `folder`."""

    def __init__(self, folder, prefix=(), options=(), **variables):
        self.folder = folder
        self.home = folder / "home"
        self.prefix = prefix  # What the command runs under.
        self.options = options
        self.variables = {"RINGFUSE_HOME": str(self.home), **variables}
        self._numbers = itertools.count(1)

    def request(self, files, hosts=1, hyperparameters=(), **fields):
        """The first of `files` is the program. A lone text is train.py."""
        files = {"train.py": files} if isinstance(files, str) else files
        self.name = name = f"job-{next(self._numbers)}"
        code = write_files(self.folder / name, files)
        program = {"sagemaker_program": next(iter(files)), "sagemaker_submit_directory": str(code)}
        return {
            "TrainingJobName": name,
            "HyperParameters": {**program, **dict(hyperparameters)},
            "ResourceConfig": {"InstanceCount": hosts},
            "OutputDataConfig": {"S3OutputPath": str(self.folder / "out")},
            **fields,
        }

    def command(self, *arguments, **options):
        return run(*self.prefix, RINGFUSE, "job", *arguments, **options, **self.variables)

    def submit(self, request, *flags, **options):
        self.name = request["TrainingJobName"]
        (self.folder / "request.json").write_text(json.dumps(request))
        return self.command("run", self.folder / "request.json", *self.options, *flags, **options)

    def run(self, *script, ending="Completed", timeout=TIMEOUT, **fields):
        ended = self.submit(self.request(*script, **fields), timeout=timeout)
        assert ended.returncode == [0, 1, 3][ENDINGS.index(ending)], ended.stdout + ended.stderr
        return ended.stdout

    def start(self, *script, **fields):
        started = self.submit(self.request(*script, **fields), "--detach")
        assert started.stdout == f"{self.name}\n", started.stderr

    def describe(self):
        return json.loads(succeed(RINGFUSE, "job", "describe", self.name, **self.variables))

    def wait(self):
        succeed(RINGFUSE, "job", "logs", "-f", self.name, **self.variables)
        return self.describe()

    def log(self):
        return (self.home / "jobs" / self.name / "log").read_text()

    def await_log(self, text, times=1):
        eventually(lambda: self.log().count(text) >= times or "ringfuse: Failed" in self.log())
        assert self.log().count(text) >= times, self.log()

    def stored(self, name="model"):
        return untar((self.folder / "out" / self.name / f"output/{name}.tar.gz").read_bytes())

    def reports(self):
        """What the processes gave to `report`, in the order of their hosts."""
        return [json.loads(text) for _, text in sorted(self.stored("output").items())]

    def close(self):
        for path in self.home.glob("jobs/*/status.json"):
            if (
                json.loads(path.read_text()).get("status", {}).get("TrainingJobStatus")
                == "InProgress"
            ):
                run(RINGFUSE, "job", "stop", path.parent.name, **self.variables)
                run(RINGFUSE, "job", "logs", "-f", path.parent.name, **self.variables)


# The start of a script.
REPORTING = """
import json, os, sys
def report(value):
    rank = next((os.environ[n] for n in ("OMPI_COMM_WORLD_RANK", "RANK") if n in os.environ), 0)
    path = f"{os.environ['SM_OUTPUT_DATA_DIR']}/{os.environ['SM_CURRENT_HOST']}.{rank}"
    with open(path, "w") as file:
        json.dump(value, file)
"""


def reporting(script):
    return REPORTING + textwrap.dedent(script)
