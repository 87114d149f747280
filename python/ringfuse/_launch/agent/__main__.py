"""Run by its path, in isolated mode, so that no file of the user's stands in for a module.

CONTACT                   runs an agent, which calls the launcher there
CONTACT SOCKET            holds one of mpirun's slots, for the agent at that socket
daemon PEERS COMMAND...   runs Open MPI's daemon
"""

import os
import socket
import sys


def _run_agent(contact: str, slot_listener: "socket.socket | None") -> None:
    from ringfuse._launch.agent.main import main  # Here, since most slots do not need it.

    main(contact, slot_listener)


if __name__ == "__main__":
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))  # It may be in the user's site.
    if sys.argv[1] == "daemon":
        from ringfuse._launch.mpi_daemons import run_daemon

        run_daemon(sys.argv[2], sys.argv[3:])
    elif len(sys.argv) == 3:
        from ringfuse._launch.agent.slots import hold_slot

        hold_slot(sys.argv[1], sys.argv[2], _run_agent)
    else:
        _run_agent(sys.argv[1], None)
