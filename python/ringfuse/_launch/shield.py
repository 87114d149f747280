"""Runs Open MPI's daemon with a scheduler's signals blocked. It is run by its path.

A daemon that ends takes the job with it, and would cut the ranks' grace period short.
"""

import os
import signal
import sys

SHIELDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which is inherited.
    os.execvp(sys.argv[1], sys.argv[1:])
