"""The launcher's part in elastic training, with real workers that need no framework."""

import os
import signal
import sys

import psutil
import pytest

import elastic_sums
import ringfuse as rf
from elastic_support import ElasticJob
from jobs import RINGFUSE, SCRIPTS, is_gone, run
from ringfuse._launch.discovery import discover
from ringfuse._launch.elasticity import Elasticity
from ringfuse._launch.hosts import whole_hosts
from ringfuse._launch.roster import Roster

SUMS = elastic_sums.__file__
QUICK = {"RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS": "2"}
PROGRAM = """
import ctypes, os, sys, threading, time
import ringfuse as rf
from ringfuse.elastic import ObjectState, run
from elastic_events import note

@run
def train(state):
    note("start")
    {}
    note("end", total=int(rf.allreduce(1, op=rf.Sum)))

rf.init()
train(ObjectState())
"""


def job_of(folder, flags, line, **variables):
    return ElasticJob(
        folder, flags, "-c", PROGRAM.format(line), PYTHONPATH=str(SCRIPTS), **variables
    )


def pids(events):
    return [event.pid for event in events]


def test_survivors_go_on_from_the_last_commit_whichever_rank_dies(tmp_path):
    with ElasticJob(tmp_path, "-np 4 --min-np 1", SUMS) as job:
        alive = pids(job.next_step(4))
        for rank in 0, 2, 0:
            os.kill(alive.pop(rank), signal.SIGKILL)
            assert pids(job.next_step(len(alive))) == alive
        elastic_sums.assert_sound(job, job.finish())
        last = job.events("start")[-1]
        assert (last.resets, last.local_rank) == ([3, 2, 1], 0)
        assert "worker 0 on localhost was ended by signal 9" in job.output()


def test_quantized_sums_between_hosts_stay_right_after_a_reset(tmp_path):
    apart = "import os, runpy; os.environ['RINGFUSE_HOST_ID'] = str(os.getpid()); "
    program = f"{apart}runpy.run_path({SUMS!r}, run_name='__main__')"
    with ElasticJob(tmp_path, "-np 3 --min-np 2", "-c", program, PYTHONPATH=str(SCRIPTS)) as job:
        os.kill(pids(job.next_step(3))[1], signal.SIGKILL)
        job.next_step(2)
        elastic_sums.assert_sound(job, job.finish())


def test_slots_come_and_go_at_commits_and_the_state_outlives_its_first_host(tmp_path):
    with ElasticJob(tmp_path, "-np 2 --min-np 1 --max-np 3", SUMS, hosts="localhost:2") as job:
        first = pids(job.next_step(2))
        job.offer("what is this?")
        job.until(lambda: "keeping the hosts" in job.output())
        job.offer("localhost:9")
        grown = pids(job.next_step(3))
        assert grown[:2] == first
        job.offer("localhost:1")
        assert pids(job.next_step(1)) == first[:1]
        job.until(lambda: all(map(is_gone, grown[1:])))
        job.offer("127.0.0.1:2")
        assert first[0] not in pids(job.next_step(2, without=first))
        elastic_sums.assert_sound(job, job.finish())
        assert "Traceback" not in job.output()


def test_a_lost_slot_is_used_again_after_the_cool_down_and_the_job_waits_for_it(tmp_path):
    with ElasticJob(tmp_path, "-np 2 --min-np 2 --blacklist-cooldown-range 1 2", SUMS) as job:
        for _ in range(2):
            dying, survivor = pids(job.next_step(2))
            os.kill(dying, signal.SIGKILL)
            assert job.next_step(2, without=[dying])[0].pid == survivor
        elastic_sums.assert_sound(job, job.finish())
        starts = job.events("start")
        assert {event.size for event in starts} == {2}
        assert len({(event.pid, event.local_rank) for event in starts}) == 4  # Each keeps its GPU.


def test_a_frozen_rank_is_dropped_and_ended(tmp_path):
    with ElasticJob(tmp_path, "-np 3 --min-np 2", SUMS, **QUICK) as job:
        frozen, *others = pids(job.next_step(3))
        os.kill(frozen, signal.SIGSTOP)
        assert pids(job.next_step(2)) == others
        job.until(lambda: is_gone(frozen))
        elastic_sums.assert_sound(job, job.finish())
        assert "worker 0 on localhost sent no heartbeat for 2 s" in job.output()


def test_a_rank_that_holds_the_gil_past_the_deadline_is_not_dropped(tmp_path):
    with job_of(
        tmp_path, "-np 2 --min-np 1", "ctypes.PyDLL(None).sleep(3 * rf.rank())", **QUICK
    ) as job:
        assert [end.total for end in job.finish()] == [2, 2]
        assert len(job.events("start")) == 2


def test_an_exception_costs_its_rank_and_no_other(tmp_path):
    with job_of(tmp_path, "-np 3 --min-np 1", "1 / (rf.rank() - 2)") as job:
        assert [end.total for end in job.finish()] == [2, 2]
        assert "ZeroDivisionError" in job.output()


@pytest.mark.parametrize(
    ("flags", "line", "message"),
    [
        ("--min-np 2", "rf.rank() == rf.size() - 1 and os._exit(7)", "than the 2 of --min-np"),
        ("--min-np 1 --reset-limit 1", "rf.rank() or os._exit(7)", "1 resets of --reset-limit"),
        ("--min-np 1 --blacklist-cooldown-range 1 1", "os._exit(7)", "exited with status 7"),
    ],
)
def test_a_job_that_cannot_go_on_says_why(tmp_path, flags, line, message):
    with job_of(tmp_path, f"-np 3 {flags}", line) as job:
        assert job.wait() == 7
        assert message in job.output().rpartition("ringfuse run: ")[2]
        assert all(map(is_gone, pids(job.events("start"))))


def test_an_exception_costs_its_rank_although_a_thread_keeps_the_process(tmp_path):
    line = "rf.rank() and (threading.Thread(target=time.sleep, args=[999]).start(), 1 / 0)"
    with job_of(tmp_path, "-np 2 --min-np 1", line, **QUICK) as job:
        assert [end.total for end in job.finish()] == [1]
        assert "worker 1 on localhost raised, and did not exit" in job.output()


def test_an_exit_with_0_in_the_middle_of_training_is_a_loss_like_any_other(tmp_path):
    with job_of(tmp_path, "-np 3 --min-np 3", "rf.rank() == 2 and sys.exit(0)") as job:
        assert job.wait() == 1
        assert "worker 2 on localhost exited with status 0 before" in job.output()
        assert not job.events("end")
    with job_of(tmp_path, "-np 3 --min-np 3", "rf.barrier(); sys.exit(0)") as job:
        assert job.wait() == 0


@pytest.mark.quick_only("os.kill(os.getpid(), 9)-0")
@pytest.mark.parametrize(
    ("ending", "status"), [("os.kill(os.getpid(), 9)", 0), ("os._exit(3)", 0), ("1 / 0", 1)]
)
def test_a_worker_that_is_lost_after_the_last_commit_fails_no_job(tmp_path, ending, status):
    line = f"state.commit(); return rf.rank() and (time.sleep(0.5), {ending})"
    with job_of(tmp_path, "-np 2 --min-np 2", line) as job:
        assert job.wait() == status, job.output()


def test_a_hosts_workers_share_one_agent_which_outlives_each(tmp_path):
    with ElasticJob(tmp_path, "-np 2 --min-np 2 --blacklist-cooldown-range 1 1", SUMS) as job:
        first = pids(job.next_step(2))
        [agent] = {psutil.Process(pid).parent() for pid in first}
        os.kill(first[0], signal.SIGKILL)
        later = pids(job.next_step(2, without=first[:1]))
        assert {psutil.Process(pid).parent() for pid in later} == {agent}


def test_the_stall_shutdown_time_ends_the_whole_job(tmp_path):
    flags = "--stall-check-warning-time-seconds 1 --stall-check-shutdown-time-seconds 1"
    with job_of(tmp_path, f"-np 2 --min-np 1 {flags}", "time.sleep(999 * rf.rank())") as job:
        assert job.wait() == 1
        assert "rank 1 has not submitted it" in job.output().rpartition("gave up: ")[2]


def test_a_reset_names_the_busy_rank_that_it_waits_for(tmp_path):
    line = "rf.rank() == 2 and os._exit(1); rf.rank() == 1 and time.sleep(999)"
    with job_of(tmp_path, "-np 3 --min-np 1", line) as job:
        job.until(lambda: "waits for the next collective of worker 1 on" in job.output())


def test_a_dismissal_costs_no_slot_and_a_gap_below_a_new_worker_is_closed():
    roster = Roster(Elasticity(3, 1, cooldown_range=(5, 5)))
    roster.set_hosts(whole_hosts([("localhost", 3)]))
    dead, *others = (roster.hire(*vacancy) for vacancy in roster.vacancies(now=0))
    roster.lose(dead, now=0)
    assert [place["LOCAL_RANK"] for _, place in roster.form_group(others)] == [0, 1]
    assert (roster.vacancies(now=4), roster.vacancies(now=6)) == ([], [("localhost", 2)])
    others[0].dismissed = True
    roster.lose(others[0], now=6)
    assert roster.vacancies(now=6) == [("localhost", 0), ("localhost", 2)]


def test_a_mismatch_is_not_tried_again(tmp_path):
    with job_of(tmp_path, "-np 2 --min-np 1", "rf.allreduce([1] * (1 + rf.rank()))") as job:
        assert job.wait() == 1
        assert "Mismatched ALLREDUCE tensor shapes" in job.output()
        assert not job.events("end")


def test_process_sets_are_added_anew_in_each_group_and_refused_at_init(tmp_path):
    line = "first = rf.add_process_set([0]); rf.rank() or rf.barrier(process_set=first); "
    with job_of(tmp_path, "-np 3 --min-np 2", line + "1 / (rf.rank() - 2)") as job:
        assert [end.total for end in job.finish()] == [2, 2]
    program = "import ringfuse as rf; rf.init(process_sets=[rf.ProcessSet([0])])"
    with ElasticJob(tmp_path, "-np 2 --min-np 1", "-c", program) as job:
        assert job.wait() == 1
        assert "call add_process_set inside" in job.output()


def test_each_group_has_its_own_timeline(tmp_path):
    flags = f"-np 3 --min-np 1 --timeline-filename {tmp_path}/trace.json"
    line = "rf.allreduce(1, name=f'of{rf.size()}'); rf.barrier(); 1 / (rf.rank() - 2)"
    with job_of(tmp_path, flags, line) as job:
        job.finish()
    assert "allreduce.of3" in (tmp_path / "trace.json").read_text()
    assert "allreduce.of2" in (tmp_path / "trace.reset1.json").read_text()


def test_a_communicator_that_cannot_be_elastic_is_refused(tmp_path):
    program = "from ringfuse._core import Communicator; Communicator()"
    with ElasticJob(tmp_path, "-np 2 --min-np 1", "-c", program) as job:
        assert job.wait() == 1
        assert "this job is elastic" in job.output()


def test_hosts_that_never_suffice_end_the_job(tmp_path):
    with ElasticJob(tmp_path, "-np 2 --elastic-timeout 1", SUMS, hosts="localhost") as job:
        assert job.wait() == 1
        assert "2 workers are needed" in job.output()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_launcher(tmp_path, number):
    with ElasticJob(tmp_path, "-np 2 --min-np 1", SUMS) as job:
        workers = pids(job.next_step(2))
        job.process.send_signal(number)
        assert job.wait() != 0
    with ElasticJob(tmp_path, "-np 1 --min-np 1", SUMS) as later:
        later.until(lambda: all(map(is_gone, workers)))


def test_a_function_returns_the_results_of_the_last_ranks():
    def work():
        from horovod.common.elastic import ObjectState

        from ringfuse.elastic import run

        @run
        def count(state):
            while state.steps < 5:
                if (state.steps, rf.rank(), rf.size()) == (3, 0, 3):
                    os._exit(1)
                state.total += int(rf.allreduce(1, op=rf.Sum))
                state.steps += 1
                state.commit()
            return rf.rank(), state.total

        rf.init()
        return count(ObjectState(steps=0, total=0))

    results = rf.run(work, num_proc=3, min_num_proc=2)
    assert results == [(0, 3 * 3 + 2 * 2), (1, 3 * 3 + 2 * 2)]


def test_an_elastic_script_also_runs_in_a_job_of_fixed_size(tmp_path):
    with job_of(tmp_path, "-np 2 --gloo", "state.commit()") as job:
        assert [end.total for end in job.finish()] == [2, 2]


@pytest.mark.parametrize(
    "printed",
    ["localhost:3", "\ufeffLocalHost : 3\r\n\r\n", "# All.\nlocalhost", "localhost\nlocalhost\n"],
)
def test_a_discovery_script_may_print_as_people_write(tmp_path, printed):
    (tmp_path / "a; b").write_text(printed, "utf-8")
    (host,) = discover(f"cat '{tmp_path}/a; b'", slots_per_host=3)
    assert (host.is_local, len(host.ranks)) == (True, 3)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("./absent.sh", "No such file"),
        ("sh -c 'echo no quota >&2; exit 3'", "exited with status 3: no quota"),
        ("a 'b", 'discovery script "a \'b": No closing quotation'),
        ("echo localhost:many", "line 1: expected HOST:N"),
    ],
)
def test_a_discovery_script_that_fails_at_the_start_is_an_error(script, message):
    ended = run(RINGFUSE, "run", "-np", 1, "--host-discovery-script", script, sys.executable)
    assert ended.returncode != 0
    assert message in ended.stderr
    assert "Traceback" not in ended.stderr
