"""The tests of torch's own suite that Gloo passes on CPUs."""

import sys

import pytest

from jobs import SCRIPTS, succeed


@pytest.mark.full
def test_the_back_end_passes_all_that_gloo_does():
    printed = succeed(sys.executable, SCRIPTS / "c10d_suite.py", "ringfuse", timeout=900)
    assert printed.endswith("111 passed, 0 failed\n")
