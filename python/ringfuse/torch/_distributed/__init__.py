"""The back end behind `torch.distributed.init_process_group("ringfuse")`."""

from __future__ import annotations

import torch.distributed as dist

SAGEMAKER_NAME = "smddp"


def register() -> None:
    """Makes the back end known to torch. It is also the target of the package's entry point."""
    if not dist.is_available() or hasattr(dist.Backend, "RINGFUSE"):
        return
    from .group import NAME
    from .joining import create_group, let_launchers_give_ranks

    for name in NAME, SAGEMAKER_NAME:
        dist.Backend.register_backend(
            name, create_group, extended_api=True, devices=["cpu", "cuda"]
        )
    let_launchers_give_ranks()
