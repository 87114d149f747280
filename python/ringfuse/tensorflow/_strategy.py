"""The `tf.distribute` strategy that a training job's `distribution` asks for."""

from __future__ import annotations

import functools
import json
import os
import socket
import sys
import time
from typing import Any, NoReturn

import tensorflow as tf

from ._keras_strategies import multi_worker_strategy, refuse_fit

_SECONDS_BETWEEN_LOOKS = 0.2


@functools.cache
def strategy() -> Any:
    """Returns the strategy that TF_CONFIG describes, or else one for this host's devices.

    Call it before TensorFlow has run anything. With parameter servers only the chief gets past
    this call: a worker serves it, and exits when the servers have.
    """
    config = _config()
    cluster = config.get("cluster", {})
    if "ps" not in cluster:
        return multi_worker_strategy() if cluster else _on_this_host()
    if config["task"]["type"] != "chief":
        _serve_while_open(cluster["ps"][0])
    refuse_fit()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    return tf.distribute.ParameterServerStrategy(resolver)


def serve() -> Any:
    config = _config()
    task = config["task"]
    return tf.distribute.Server(config["cluster"], task["type"], task["index"], protocol="grpc")


def _config() -> Any:
    return json.loads(os.environ.get("TF_CONFIG") or "{}")


def _serve_while_open(endpoint: str) -> NoReturn:
    server = serve()  # noqa: F841 - it serves for as long as it exists
    host, _, port = endpoint.rpartition(":")
    was_open = False
    while True:
        try:
            socket.create_connection((host, int(port))).close()
            was_open = True
        except OSError:
            if was_open:
                sys.exit()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _on_this_host() -> Any:
    gpus = len(tf.config.list_physical_devices("GPU"))
    requested = os.environ.get("RINGFUSE_MIRRORED_DEVICES")
    if not requested and gpus < 2:
        return tf.distribute.get_strategy()
    count = int(requested or gpus)
    if 0 < gpus < count:
        raise ValueError(f"mirrored asks for {count} devices, but this host has {gpus} GPU(s)")
    if gpus:
        return tf.distribute.MirroredStrategy([f"GPU:{index}" for index in range(count)])
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )
    # Its default collectives can hang between CPU devices.
    return tf.distribute.MirroredStrategy(
        [f"CPU:{index}" for index in range(count)], tf.distribute.ReductionToOneDevice()
    )
