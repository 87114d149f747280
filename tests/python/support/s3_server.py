"""An S3 server for tests and benchmarks: SeaweedFS, or moto's where that is not installed."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from jobs import ROOT, TIMEOUT, unused_port

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


def settings_for(endpoint):
    """The variables that lead a client to that server, and nowhere else."""
    return {
        **KEYS,
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _command(folder, port):
    weed = shutil.which("weed", path=f"{ROOT}/build/seaweedfs/bin:{os.environ['PATH']}")
    if weed is None:
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    key = dict(zip(("accessKey", "secretKey"), KEYS.values()))
    user = {"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = [
        f"-{service}.port{kind}={unused_port()}"
        for service in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    return [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports),
        *("-master.telemetry=false", "-master.raftHashicorp", "-master.volumeSizeLimitMB=64"),
        *("-master.electionTimeout=1s", "-volume.max=64", "-volume.minFreeSpace=0"),
        *("-s3", f"-s3.port={port}", f"-s3.port.grpc={unused_port()}", "-s3.port.iceberg=0"),
        *(f"-s3.config={folder}/s3.json", f"-s3.localSocket={folder}/s3"),
        f"-filer.localSocket={folder}/filer",
    ]


class S3Server:
    """It has the bucket "demo"."""

    def __init__(self, folder: Path):
        port = unused_port()
        endpoint = f"http://127.0.0.1:{port}"
        self.settings = settings_for(endpoint)
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(_command(folder, port), stdout=log, stderr=log)
        self.client = boto3.session.Session(*KEYS.values(), region_name="us-east-1").client(
            "s3",
            endpoint_url=endpoint,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1}, defaults_mode="legacy"
            ),
        )
        for _ in range(10 * TIMEOUT):
            assert self._process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(
                botocore.exceptions.BotoCoreError, self.client.exceptions.ClientError
            ):
                self.client.create_bucket(Bucket="demo")
                return
            time.sleep(0.1)
        self.close()
        raise AssertionError((folder / "log").read_text())

    def put(self, key, data):
        self.client.put_object(Bucket="demo", Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket="demo", Key=key)["Body"].read()

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket="demo", Prefix=prefix).get("Contents", [])
        return sorted(each["Key"][len(prefix) :] for each in found if each["Key"][-1] != "/")

    def close(self):
        self._process.kill()
        self._process.wait()
