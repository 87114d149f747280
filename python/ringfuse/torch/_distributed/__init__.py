"""The back end behind `torch.distributed.init_process_group("ringfuse")`."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

from ..._base.environment import is_replaced

NAME, SAGEMAKER_NAME, GLOO = "ringfuse", "smddp", "gloo"


def register() -> None:
    """Makes the back end known to torch. It is also the target of the package's entry point."""
    if not dist.is_available() or hasattr(dist.Backend, "RINGFUSE"):
        return
    from .group import DEVICES, WANTS_FLIGHT_RECORDER
    from .joining import can_replace_gloo, create_group, let_launchers_give_ranks

    unrecorded: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    for name in NAME, SAGEMAKER_NAME, *[GLOO] * (is_replaced(GLOO) and can_replace_gloo()):
        create: Any = functools.partial(create_group, name)
        dist.Backend.register_backend(name, create, extended_api=True, devices=DEVICES)
        if not WANTS_FLIGHT_RECORDER:
            unrecorded.add(name)
    let_launchers_give_ranks()
