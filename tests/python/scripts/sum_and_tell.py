"""Checks two sums, and tells where it ran, over what, and the variables named."""

import json
import os
import socket
import sys

import numpy as np

import ringfuse as rf

rf.init()
for count in 1, 1 << 19:
    total = rf.allreduce(np.full(count, rf.rank(), np.float32), op=rf.Sum)
    assert (total == sum(range(rf.size()))).all()
facts = [socket.gethostname(), "mpi" if rf.mpi_enabled() else "tcp", *map(os.getenv, sys.argv[1:])]
if (everyone := rf.allgather_object(facts)) and rf.rank() == 0:
    print("told", json.dumps(everyone), flush=True)
