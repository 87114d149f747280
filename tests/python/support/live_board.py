"""A job that writes a point when it is told to, and its TensorBoard in Chromium."""

import contextlib
import shutil
import subprocess

from playwright.sync_api import sync_playwright

from jobs import RINGFUSE, TIMEOUT, environment

WRITES_WHEN_TOLD = """
    import itertools, os, time
    from ringfuse.cnn._events import Events
    events = Events("/opt/ml/output/tensorboard", 1)
    for step in itertools.count(1):
        while not os.path.exists(f"{os.environ['ORDERS']}/{step}"):
            time.sleep(0.005)
        events.add_accuracy(step, 7000 + step)
"""


@contextlib.contextmanager
def viewer(source, **variables):
    """Gives its URL."""
    command = [RINGFUSE, "tensorboard", source, "--port", "0"]
    with subprocess.Popen(
        command, env=environment(**variables), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def start_writer(jobs, store):
    """Returns a function that has it write a step, and gives the value."""

    def write(step):
        (jobs.folder / str(step)).touch()
        return 7000 + step

    config = {"S3OutputPath": store}
    jobs.start(
        WRITES_WHEN_TOLD, TensorBoardOutputConfig=config, Environment={"ORDERS": str(jobs.folder)}
    )
    return write


@contextlib.contextmanager
def browser(width=1280):
    """Gives an empty page of Chromium's."""
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback]
        )
        yield launched.new_page(viewport={"width": width, "height": 800})


@contextlib.contextmanager
def chromium(url):
    """Gives the page, and a function that waits until a chart's table has a value."""
    with browser() as page:
        page.goto(url)

        def await_value(value):
            shown = """value => [...document.querySelectorAll("scalar-card")].some(
                card => card.innerText.replaceAll(",", "").includes(value))"""
            page.wait_for_function(shown, arg=str(value), timeout=1000 * TIMEOUT, polling=50)

        yield page, await_value
