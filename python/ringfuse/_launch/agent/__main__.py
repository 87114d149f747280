"""Run by its path, in isolated mode, so that no file of the user's stands in for a module.

Its arguments are how to call the launcher, and under mpirun the name of the slots' socket.
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))  # It may be in the user's site.
    if len(sys.argv) == 3:
        from ringfuse._launch.agent.slots import hold_slot

        hold_slot(*sys.argv[1:])
    else:
        from ringfuse._launch.agent.main import main

        main(sys.argv[1], None)
