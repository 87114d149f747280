"""The live TensorBoard."""

import contextlib
import json
import re
import urllib.error
import urllib.request

import psutil
import pytest

from job_support import MPI, eventually
from jobs import RINGFUSE, run
from live_board import chromium, start_writer, viewer
from ringfuse.jobs import Estimator


def scalars(url, tag):
    """As TensorBoard's own reader has them."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    query = f"{url}data/plugin/scalars/scalars?run=.&tag={tag}"
    with contextlib.suppress(urllib.error.HTTPError), direct.open(query) as answer:
        return {step: value for _, step, value in json.load(answer)}
    return {}


def test_the_viewer_follows_a_running_job_through_s3(training_jobs, s3):
    write = start_writer(training_jobs, "s3://demo/boards")
    earlier = set(psutil.Process().children())
    # It has no record of the job, as on another machine.
    with viewer("s3://demo/boards/job-1/tensorboard-output", **s3.settings) as url:
        written = {}
        for step in (1, 2):
            written[step] = write(step)
            eventually(lambda: scalars(url, "accuracy") == written)
        # Not all children: the ranks of other tests' fixtures listen too, and some may end now.
        [board] = set(psutil.Process().children()) - earlier
        family = [board, *board.children(recursive=True)]
        listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert listening
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.full
def test_the_page_shows_new_points_by_itself(training_jobs, s3):
    write = start_writer(training_jobs, "s3://demo/pages")
    with viewer("job-1", **training_jobs.variables) as url, chromium(url) as (page, await_value):
        page.evaluate("window.sameDocument = true")
        for step in (1, 2, 3):
            await_value(write(step))
        assert page.evaluate("window.sameDocument")


@pytest.mark.full
def test_the_reference_model_logs_and_fit_serves(training_jobs, tmp_path, capsys):
    command = "ringfuse cnn --synthetic --epochs 2 --json --tensorboard /opt/ml/output/tensorboard"
    estimator = Estimator(container_entry_point=command.split(), instance_count=2, distribution=MPI)
    estimator.fit(job_name="cnn", run_tensorboard_locally=True)
    printed = capsys.readouterr().out
    assert re.search(
        r"TensorBoard for \S+/cnn/tensorboard-output is at http://127.0.0.1:6(?!00)\d+/", printed
    )
    result = json.loads(re.search(r"{.*}", printed)[0])

    with viewer("cnn", **training_jobs.variables) as url:
        eventually(lambda: len(scalars(url, "accuracy")) == 2)
        accuracy, loss, speed = (
            scalars(url, tag) for tag in ("accuracy", "loss", "images_per_second")
        )
    last = max(accuracy)
    assert accuracy[last] == pytest.approx(result["accuracy"])
    assert loss[last] < loss[min(loss)]
    assert speed.keys() == loss.keys()


def test_a_source_with_nothing_to_show_is_named(training_jobs):
    training_jobs.run("")
    for source, expected in [
        ("job-1", "has no TensorBoardOutputConfig"),
        ("job-2", "the nearest is job-1"),
    ]:
        assert expected in run(RINGFUSE, "tensorboard", source, **training_jobs.variables).stderr
