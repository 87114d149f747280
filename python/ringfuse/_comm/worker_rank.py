"""Which worker of how many this process is."""

from __future__ import annotations

import json
import os
import sys

from . import world

_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("RANK", "WORLD_SIZE"),
)


def find_place() -> tuple[int, int]:
    if world.is_initialized() and world.size() > 1:
        return world.rank(), world.size()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in _VARIABLES:
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            return int(os.environ[rank]), int(os.environ[size])
    hosts = json.loads(os.environ.get("SM_HOSTS", "[]"))
    if (host := os.environ.get("SM_CURRENT_HOST")) in hosts:
        return hosts.index(host), len(hosts)
    return 0, 1
