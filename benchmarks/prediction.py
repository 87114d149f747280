"""Compares the step that the profiler predicts for int8 with the one that then comes.

It makes test hosts, and needs tests/python/support on its path.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from launching import ENVIRONMENT, HERE, TESTHOSTS, output_of, test_hosts
from namespaces import NAME, stand_in_for_ssh

RINGFUSE = sys.executable, "-m", "ringfuse"


def compare(rate):
    with test_hosts(2, rate), tempfile.TemporaryDirectory() as directory:
        variables = stand_in_for_ssh(Path(directory))

        def seconds_with(*options):
            run = *RINGFUSE, "run", "--gloo", "-np", 2, "-H", "host1:1,host2:1", *options
            command = TESTHOSTS, "host1", *run, sys.executable, HERE / "text_model.py"
            return json.loads(re.search("{.*}", output_of(command, **variables))[0])["seconds"]

        profile = Path(directory, "profile")
        figures = {"exact": seconds_with("--profile", profile)}
        # On a slow processor most of the transfer is hidden, and the rule would stay silent.
        rule = "--rule", "CommunicationBound", "threshold=0"
        report = output_of([*RINGFUSE, "report", profile, "--json", *rule])
        told = re.search(r"would take about ([\d,]+) ms", report)
        figures["predicted"] = int(told[1].replace(",", "")) / 1000
        figures["measured"] = seconds_with("--compression", "int8")
        print(json.dumps({"race": rate, "bytes": 0, **figures}))


if __name__ == "__main__":
    ENVIRONMENT.update(NAME)  # The stand-in for ssh knows the hosts by that name.
    for rate in "100mbit", "1gbit":
        compare(rate)
