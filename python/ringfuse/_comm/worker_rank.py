"""Which worker of how many this process is."""

from __future__ import annotations

import json
import os
import sys

from .._base.environment import launched_rank_and_size
from . import world


def find_place() -> tuple[int, int]:
    if world.is_initialized() and world.size() > 1:
        return world.rank(), world.size()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if launched := launched_rank_and_size():
        return launched
    hosts = json.loads(os.environ.get("SM_HOSTS", "[]"))
    if (host := os.environ.get("SM_CURRENT_HOST")) in hosts:
        return hosts.index(host), len(hosts)
    return 0, 1
