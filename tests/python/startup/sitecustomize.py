"""Spares the processes of the quick suite Python's full collections.

With a framework imported, they take a third of a short job's time. The young collections stay as
they are, and so does the exit of a process with no framework.
"""

import atexit
import gc
import sys

gc.set_threshold(*gc.get_threshold()[:2], 1000)


@atexit.register
def _leave_cycles_to_the_system():
    # Triton's bindings would list them as leaks.
    if sys.modules.keys() & {"jax", "tensorflow", "torch"} and "triton" not in sys.modules:
        gc.freeze()
