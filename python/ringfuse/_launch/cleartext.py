"""The variables for a spawner that sends its whole environment to other hosts, unencrypted.

srun does, and so does Hydra, even when told to give the ranks none.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from .._base.port_guard import PEERS_VARIABLE

_TO_START = rf"PATH|LD_LIBRARY_PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|LANG|LC_.*|{PEERS_VARIABLE}"
# Slurm's other variables describe the job's tasks, and srun would take them for an agent's needs.
FOR_SRUN = re.compile(rf"{_TO_START}|SLURM_(JOB_ID|CONF|CONF_SERVER|CLUSTER_NAME)")
FOR_MPIRUN = re.compile(
    rf"{_TO_START}|SSH_AUTH_SOCK|KRB5CCNAME"
    r"|(HWLOC|HYDRA|I_MPI|OMPI|OPAL|PMIX?|PRTE|SLURM|SRUN)_.*"
)
_PRIVATE = re.compile(r"SLURM_JWT|.*SECRET.*")


def only(needed: re.Pattern[str], environment: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in environment if needed.fullmatch(name))
    return {name: environment[name] for name in names if not _PRIVATE.fullmatch(name)}
