"""Run by its path, in isolated mode, so that no file of the user's stands in for a module.

CONTACT                   runs an agent, which calls the launcher there
CONTACT SOCKET            holds one of mpirun's slots, for the agent at that socket
daemon PEERS COMMAND...   runs Open MPI's daemon
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))  # It may be in the user's site.
    if sys.argv[1] == "daemon":
        from ringfuse._launch.mpi_daemons import run_daemon

        run_daemon(sys.argv[2], sys.argv[3:])
    elif len(sys.argv) == 3:
        from ringfuse._launch.agent.slots import hold_slot

        hold_slot(*sys.argv[1:])
    else:
        from ringfuse._launch.agent.main import main

        main(sys.argv[1], None)
