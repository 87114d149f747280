"""Which of a script's writes to its checkpoint folder reach the store, and when."""

import itertools
import os
import textwrap
from pathlib import Path

import pytest

from job_support import eventually, write_files
from ringfuse._storage import transaction
from ringfuse._storage.disk import Disk, FileChanged
from ringfuse._storage.mirror import upload_versions
from ringfuse._storage.store import Store, join
from ringfuse.jobs._shapes import missing_parts

START = """
import os, signal, subprocess, sys, threading, time
os.chdir("/opt/ml/checkpoints")
def save(name, text):
    with open(name, "w") as file:
        file.write(text)
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def await_store(name, text):
    path = os.path.join(os.environ["STORE"], name)
    while not os.path.exists(path) or open(path).read() != text:
        time.sleep(0.05)
def repeat(work):
    def loop():
        while not time.sleep(0.05):
            work()
    threading.Thread(target=loop, daemon=True).start()
"""
OLD = {"shard-0": "old", "shard-1": "old"}
NEW = dict.fromkeys(OLD, "new")


def files_in(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.fixture
def store(tmp_path):
    return write_files(tmp_path / "kept", OLD)


def job_for(store, script, wrapper=None, hosts=1):
    files = {"train.py": START + textwrap.dedent(script)}
    files = {"train.sh": wrapper, **files} if wrapper else files
    return (files, hosts), {
        "CheckpointConfig": {"S3Uri": str(store)},
        "Environment": {"STORE": str(store)},
    }


def run(jobs, store, script, ending="Failed", **how):
    arguments, fields = job_for(store, script, **how)
    return jobs.run(*arguments, ending=ending, **fields)


HALF = "save('shard-0', 'new'); file = open('shard-1', 'w'); file.write('n'); file.flush(); "
CUT = {
    "killed with a file open": HALF + "die()",
    "killed after a stall": HALF + "time.sleep(1.7); die()",
    "killed between shards": "save('shard-0', 'new'); die()",
    "an exception that closes the file": "with open('shard-0', 'w'): raise OSError",
    "an exception, and a slow exit": "save('shard-0', 'new'); "
    "threading.Thread(target=time.sleep, args=[9]).start(); 1 / 0",
    "removed, with no successor": "os.remove('shard-0'); time.sleep(1.7); die()",
}


@pytest.mark.parametrize("case", CUT)
def test_a_burst_that_was_cut_short_changes_nothing(training_jobs, store, case):
    log = run(training_jobs, store, CUT[case])
    assert files_in(store) == OLD
    if not case.startswith("removed"):
        kept = training_jobs.home / "jobs/job-1/hosts/algo-1/ml/checkpoints"
        assert f"algo-1 has them in {kept}" in log
        assert files_in(kept) != OLD


@pytest.mark.parametrize("ending", ["die()", "1 / 0"])
def test_a_wrapper_cannot_hide_that_the_script_was_cut_short(training_jobs, store, ending):
    if ending == "die()" and tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("before Linux 6.15 only its parent learns how a process ended")
    script = f"time.sleep(1); save('shard-0', 'new'); {ending}"
    run(training_jobs, store, script, "Completed", wrapper="python train.py; true\n")
    assert files_in(store) == OLD


LOGS = {
    "open": "log = open('log', 'w'); repeat(lambda: print(1, file=log, flush=True))",
    "appended to": "repeat(lambda: open('log', 'a').write('1'))",
    "rewritten": "repeat(lambda: save('log', str(time.time())))",
}


@pytest.mark.quick_only("appended to")
@pytest.mark.parametrize("log", LOGS)
def test_a_log_holds_back_only_itself(training_jobs, store, log):
    script = f"""
        {LOGS[log]}
        save("shard-0", "new"), save("shard-1", "new")
        await_store("shard-0", "new"), await_store("shard-1", "new")
        die()
    """
    run(training_jobs, store, script)
    assert {name: (store / name).read_text() for name in NEW} == NEW


def test_a_removal_follows_a_successor_and_not_a_note(training_jobs, tmp_path):
    store = write_files(tmp_path / "kept", dict.fromkeys("0123", "shard"))
    script = """
        list(map(os.remove, "0123"))
        save("note", "words"), await_store("note", "words"), time.sleep(0.3)
        print("still", sorted(os.listdir(os.environ["STORE"])))
        save("4", "x")
    """
    assert "'0', '1', '2', '3', 'note']" in run(training_jobs, store, script, "Completed")
    assert files_in(store) == {"4": "x", "note": "words"}


LARGE = dict.fromkeys(OLD, "o" * 100_000)
LEAVES_A_SAVE = {
    "within a file": "with open('shard-0', 'w') as file: file.write('n'); wait()",
    "between shards": "save('shard-0', 'n' * 100_000); wait()",
}


@pytest.mark.parametrize("case", LEAVES_A_SAVE)
def test_a_handler_that_exits_in_the_middle_of_a_save_changes_nothing(training_jobs, store, case):
    script = f"""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        def wait():
            open(os.environ["STORE"] + "/../home/jobs/job-1/stop", "w"), time.sleep(600)
        {LEAVES_A_SAVE[case]}
    """
    run(training_jobs, write_files(store, LARGE), script, "Stopped")
    assert files_in(store) == LARGE


@pytest.mark.parametrize(("then", "ending"), [("1 / 0", "Failed"), ("pass", "Completed")])
def test_a_smaller_file_waits_to_see_whether_the_script_fails(training_jobs, store, then, ending):
    script = f"save('shard-0', 'n'); time.sleep(2); {then}"
    run(training_jobs, write_files(store, LARGE), script, ending)
    assert files_in(store) == (LARGE if ending == "Failed" else {**LARGE, "shard-0": "n"})


STEP_1 = {"step-1/model": "old", "step-1/optimizer": "old"}


@pytest.mark.quick_only("shards")
@pytest.mark.parametrize(
    ("before", "first", "second"),
    [(OLD, "shard-0", "shard-1"), (STEP_1, "step-2/model", "step-2/optimizer")],
    ids=["shards", "a numbered folder"],
)
def test_parts_that_are_written_slowly_are_stored_together(
    training_jobs, tmp_path, before, first, second
):
    store = write_files(tmp_path / "kept", before)
    script = f"""
        os.mkdir("step-2"), save("{first}", "new"), time.sleep(2.5)
        path = os.path.join(os.environ["STORE"], "{first}")
        print("early:", os.path.exists(path) and open(path).read() == "new")
        save("{second}", "new"), await_store("{first}", "new"), await_store("{second}", "new")
    """
    assert "early: False" in run(training_jobs, store, script, "Completed")


def test_shards_that_are_always_slow_are_stored_together_from_the_second_save(
    training_jobs, tmp_path
):
    script = """
        for name in "shard-0", "shard-1":
            save(name, "old"), await_store(name, "old")
        save("shard-0", "new"), time.sleep(2.5), die()
    """
    run(training_jobs, tmp_path / "kept", script)
    assert files_in(tmp_path / "kept") == OLD


@pytest.mark.parametrize(
    ("before", "names", "missing"),
    [
        ("1/s-0 1/s-1 1/s-2", "2/s-0", 2),
        ("1/s-0 1/s-1 2/s-0 2/s-1", "3/s-0 3/s-1 4/s-1", 1),
        ("a0-b0 a0-b1 a1-b0 a1-b1", "a0-b0 a1-b0", 2),
        ("1-of-3 2-of-3 3-of-3", "1-of-3 3-of-3", 1),
        ("out/1/model out/1/optimizer", "out/2/optimizer", 1),
        ("1/s-0 1/s-1", "2/s-0 2/s-1", 0),
        ("1/s-0 1/s-1", "2/s-0 2/s-1 2/s-2", 0),
        ("epoch-1 epoch-2", "epoch-3", 0),
        ("last best", "last", 0),
        ("run-1/last run-1/config", "run-1/last", 0),
        ("1/model 1/config 2/model", "3/model", 0),
        ("1/model 1/scores", "2/model 3/model", 0),
    ],
)
def test_missing_parts_are_told_from_successive_checkpoints(before, names, missing):
    assert missing_parts(names.split(), before.split()) == missing


SAVES_AND_FAILS = {
    "renamed": ({"last": "old"}, "save('draft', 'new'), os.rename('draft', 'last')", ["last"]),
    "a new name": ({"epoch-1": "old", "epoch-2": "old"}, "save('epoch-3', 'new')", ["epoch-3"]),
    "one of two shards": (OLD, "save('draft', 'new'), os.rename('draft', 'shard-0')", []),
    "only given its size": ({"epoch-1": "o" * 99_999}, "open('epoch-2', 'w').truncate(99_999)", []),
    "a new folder": (
        STEP_1,
        "os.mkdir('step-2'), save('step-2/model', 'new'), save('step-2/optimizer', 'new')",
        ["step-2/model", "step-2/optimizer"],
    ),
    "half of a folder": (STEP_1, "os.mkdir('step-2'), save('step-2/model', 'new')", []),
    "half of a file": ({"epoch-1": "old"}, "save('epoch-2', 'n')", []),
    "half, in place": ({"last": "old"}, "with open('last', 'r+') as file: file.write('n')", []),
}


@pytest.mark.parametrize("case", SAVES_AND_FAILS)
def test_a_save_just_before_an_error_is_stored_if_it_is_plainly_whole(
    training_jobs, tmp_path, case
):
    before, saving, stored = SAVES_AND_FAILS[case]
    store = write_files(tmp_path / "kept", before)
    run(training_jobs, store, f"{saving}\n1 / 0")
    assert files_in(store) == {**before, **dict.fromkeys(stored, "new")}


def test_one_file_that_is_saved_with_no_pause_is_stored(training_jobs, tmp_path):
    store = write_files(tmp_path / "kept", {"last": "old"})
    script = """
        log = open("log", "w")
        while open(os.environ["STORE"] + "/last").read() == "old":
            save("last", "new"), time.sleep(0.4)
        die()
    """
    run(training_jobs, store, script)
    assert files_in(store) == {"last": "new"}


@pytest.mark.parametrize("copies_first", [False, True])
def test_a_copy_lets_an_upload_outlast_the_next_save(tmp_path, copies_first):
    class SlowStore(Store):
        def write(self, uri, chunks, mode=None):
            (tmp_path / "in/last").write_text("a later one")
            super().write(uri, chunks, mode)

    path = write_files(tmp_path / "in", {"last": "new"}) / "last"
    path.chmod(0o640)
    files, uri = {"last": (path, Disk().stamp(str(path)))}, str(tmp_path / "kept")
    if not copies_first:
        with pytest.raises(FileChanged):
            upload_versions(SlowStore(), files, uri, None)
        return
    upload_versions(SlowStore(), files, uri, tmp_path)
    assert files_in(tmp_path) == {"in/last": "a later one", "kept/last": "new"}
    assert Disk().mode(f"{uri}/last") == 0o640


def test_a_cut_burst_leaves_no_half_of_one_that_the_store_has_missed(training_jobs, store):
    script = """
        os.symlink("nowhere", block := os.environ["STORE"] + "/.ringfuse-pending")
        save("shard-0", "1"), save("shard-1", "1")
        while "tried again" not in open(os.environ["STORE"] + "/../home/jobs/job-1/log").read():
            time.sleep(0.05)
        save("shard-0", "2"), os.remove(block), 1 / 0
    """
    run(training_jobs, store, script, "Completed", wrapper="python train.py; true\n")
    assert files_in(store) == OLD


def test_a_script_may_kill_its_own_helper(training_jobs, store):
    script = """
        helper = subprocess.Popen(["sleep", "600"])
        time.sleep(0.5), save("shard-0", "new"), save("shard-1", "new")
        helper.kill(), helper.wait()
    """
    run(training_jobs, store, script, "Completed")
    assert files_in(store) == NEW


def test_a_host_that_is_told_to_end_saves_and_is_retried(training_jobs, store):
    script = """
        def on_stop(*_):
            time.sleep(6), save("shard-0", "new"), save("shard-1", "new"), sys.exit()
        signal.signal(signal.SIGTERM, on_stop)
        if open("shard-0").read() == "old":
            os.kill(int(os.environ["AGENT"]), signal.SIGTERM), time.sleep(600)
    """
    arguments, fields = job_for(store, script, "AGENT=$PPID python train.py; true\n")
    log = training_jobs.run(*arguments, **fields, RetryStrategy={"MaximumRetryAttempts": 1})
    assert "Trying again, after this: the host algo-1 was told to end" in log
    assert files_in(store) == NEW


def test_a_link_is_stored_with_its_checkpoint(training_jobs, store):
    script = """
        save("shard-0", "new"), save("shard-1", "new")
        os.symlink("/opt/ml/checkpoints/shard-0", "latest")
        await_store("latest", "new"), die()
    """
    run(training_jobs, store, script)


def test_one_hosts_shard_waits_for_the_others(training_jobs, store):
    script = f"""
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            file = open("shard-1", "w")
            open("{store}.opened", "w"), time.sleep(2.5), die()
        while not os.path.exists("{store}.opened"):
            time.sleep(0.05)
        save("shard-0", "new"), time.sleep(600)
    """
    run(training_jobs, store, script, hosts=2)
    assert files_in(store) == OLD


@pytest.mark.quick_only("wrapped", "no handler")
@pytest.mark.parametrize(
    ("script", "wrapper", "expected"),
    [
        ("handle(); print('ready')", "python train.py | tee log; true\n", NEW),
        ("os.environ['SM_CURRENT_HOST'] == 'algo-1' and handle(); print('ready')", None, NEW),
        ("repeat(lambda: save('shard-0', 'new')); time.sleep(0.3); print('ready')", None, OLD),
        ("repeat(lambda: save('shard-0', 'new')); time.sleep(3); print('ready')", None, OLD),
    ],
    ids=["wrapped", "one host's handler", "no handler", "no handler, and no pause"],
)
def test_a_stop_stores_what_a_handler_saves(training_jobs, store, script, wrapper, expected):
    handler = """
def on_stop(*_):
    print("saving"), save("shard-0", "new"), time.sleep(0.3), save("shard-1", "new"), sys.exit(143)
handle = lambda: signal.signal(signal.SIGTERM, on_stop)
"""
    arguments, fields = job_for(store, f"{handler}{script}; time.sleep(600)", wrapper, hosts=2)
    training_jobs.start(*arguments, **fields)
    training_jobs.await_log("ready", 2)
    training_jobs.command("stop", training_jobs.name)
    assert training_jobs.wait()["TrainingJobStatus"] == "Stopped"
    assert files_in(store) == expected


@pytest.mark.quick_only("checkpoints")
@pytest.mark.parametrize("folder", ["checkpoints", "output/tensorboard"])
def test_of_two_hosts_files_the_firsts_is_stored_and_the_other_kept(
    training_jobs, tmp_path, folder
):
    store = tmp_path / ("kept" if folder == "checkpoints" else "tb/job-1/tensorboard-output")
    script = f"""
        os.chdir("/opt/ml/{folder}")
        if (host := os.environ["SM_CURRENT_HOST"]) == "algo-1":
            await_store("state", "algo-2")
        save("state", host), await_store("state", "algo-1"), save("state", host)
    """
    arguments, fields = job_for(store, script, hosts=2)
    fields |= {
        "CheckpointConfig": {"S3Uri": "kept"},
        "TensorBoardOutputConfig": {"S3OutputPath": "tb"},
    }
    log = training_jobs.run(*arguments, **fields)
    kept = training_jobs.home / "jobs/job-1/hosts/algo-2/ml" / folder
    assert (files_in(store), files_in(kept)) == ({"state": "algo-1"}, {"state": "algo-2"})
    assert log.count(f"algo-2 keeps its own, and any other such file, in {kept}") == 1


def test_a_checkpoint_is_stored_while_the_job_runs(training_jobs, store):
    arguments, fields = job_for(store, "save('shard-2', 'more'); time.sleep(600)")
    training_jobs.start(*arguments, **fields)
    eventually(lambda: sorted(os.listdir(store)) == ["shard-0", "shard-1", "shard-2"])


class Crash(BaseException):
    pass


class CrashingStore(Store):
    """Does so many changes, and then no more."""

    def __init__(self, changes):
        super().__init__()
        self._counter, self._changes = itertools.count(), changes
        for name in ("write", "move", "remove", "remove_tree"):
            setattr(self, name, self._guarded(getattr(self, name)))

    def _guarded(self, change):
        def guarded(*arguments):
            if next(self._counter) >= self._changes:
                raise Crash
            return change(*arguments)

        return guarded


def test_a_commit_that_stops_at_any_step_is_whole_or_absent(tmp_path):
    before = {"same": "old", "gone": "old", "file": "old", "folder/a": "old"}
    after = {"same": "new", "added/b": "new", "file/c": "new", "folder": "new"}
    outcomes, stage = [], transaction.new_stage()
    for changes in range(15):
        uri, store = str(write_files(tmp_path / str(changes), before)), CrashingStore(changes)
        try:
            for name, text in after.items():
                store.write(join(transaction.stage_uri(uri, stage), name), [text.encode()])
            transaction.commit(store, uri, stage, before.keys() - after.keys())
        except Crash:
            transaction.recover(Store(), uri)
        outcomes.append({name: Path(uri, name).read_text() for name in Store().find(uri)})
    assert outcomes == [before] * 5 + [after] * 10
    assert files_in(tmp_path / "14") == after


def test_two_jobs_may_commit_to_one_folder(tmp_path):
    uri, store = str(tmp_path), Store()
    stages = {"a": transaction.new_stage(), "b": transaction.new_stage(), "abandoned": "1000-ab"}
    for name, stage in stages.items():
        store.write(join(transaction.stage_uri(uri, stage), name), [name.encode()])
    transaction.commit(store, uri, stages["a"], [])
    transaction.recover(store, uri)
    transaction.commit(store, uri, stages["b"], [])
    assert files_in(tmp_path) == {"a": "a", "b": "b"}
