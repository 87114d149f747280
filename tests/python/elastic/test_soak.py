from jobs import needs_root
from soak import KINDS, soak


def test_a_job_on_two_hosts_survives_faults_of_each_kind(tmp_path):
    needs_root()
    assert set(soak(tmp_path, faults=8, seed=1)) == set(KINDS)
