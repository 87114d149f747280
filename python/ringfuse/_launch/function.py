"""Runs a Python function on every rank of a new job."""

from __future__ import annotations

import os
import pickle
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

_Result = TypeVar("_Result")


def run(
    func: Callable[..., _Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_Result]:
    """Calls `func(*args, **kwargs)` on `num_proc` ranks, and returns the results in rank order.

    `func` travels by cloudpickle, and calls `init` itself. The options are those of `ringfuse run`.
    If a rank fails, the job is ended and a `RuntimeError` gives that rank's error.
    """
    # Here, so that a rank's `import ringfuse` does not pay for the launcher.
    from .choice import launcher_for
    from .elasticity import choose_elasticity
    from .grace import SECONDS_TO_END, grace_seconds
    from .launcher import JobFailed
    from .mpi.finding import choose_mpi
    from .plan import Plan, choose_hosts, split_interfaces

    if use_gloo and use_mpi:
        raise ValueError("give either use_gloo or use_mpi, not both")
    size = _renamed("np", np, "num_proc", num_proc)
    nics = _renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    elastic = choose_elasticity(
        size,
        min_size=_renamed("min_np", min_np, "min_num_proc", min_num_proc),
        max_size=_renamed("max_np", max_np, "max_num_proc", max_num_proc),
        discovery_script=host_discovery_script and os.fspath(host_discovery_script),
        slots_per_host=slots,
        reset_limit=reset_limit,
        cooldown_range=cooldown_range,
    )

    plan = Plan(
        [os.fspath(executable or sys.executable), "-m", f"{__package__}.call"],
        choose_hosts(size, hosts, hostfile, elastic),
        choose_mpi("gloo" if use_gloo else "mpi" if use_mpi else None, elastic is not None),
        interfaces=split_interfaces([nics] if isinstance(nics, str) else nics or []),
        mpi_arguments=shlex.split(mpi_args or ""),
        ssh_port=ssh_port,
        ssh_identity_file=ssh_identity_file and os.fspath(ssh_identity_file),
        start_timeout=start_timeout,
        grace_seconds=grace_seconds(SECONDS_TO_END),
        output_directory=output_filename,
        verbose=bool(verbose),
        call=pickle.dumps(sys.path) + cloudpickle.dumps((func, args, kwargs or {})),
        elastic=elastic,
    )
    results = launcher_for(plan).run()
    if b"" in results:
        raise JobFailed(f"rank {results.index(b'')} exited before the function had returned")
    return [pickle.loads(result) for result in results]


def _renamed(old_name: str, old: Any, new_name: str, new: Any) -> Any:
    if old is None:
        return new
    warnings.warn(f"{old_name} is deprecated; use {new_name}", DeprecationWarning, stacklevel=3)
    return old
