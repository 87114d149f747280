"""The page, and what it says of a profile with parts missing."""

import json
import shutil

import pytest

from jobs import DATA, RINGFUSE, run
from profiler_support import PLANTED, findings, profile, report, write_samples

MARKUP = '<img src=x onerror=alert(1)><a href="x">&amp;<script>'


@pytest.fixture
def stored(tmp_path):
    """Format 1, of 30 steps on 2 ranks, of which rank 1 sleeps for 50 ms after each."""
    return shutil.copytree(DATA / "profile-1", tmp_path / "run")


def said(folder):
    return " ".join(report(folder).split())


def test_a_stored_profile_opens(stored):
    [found] = findings(stored)
    assert list(found) == ["rule", "status", "step", "rank", "tensor", "message"]
    assert (found["rule"], found["rank"]) == ("Straggler", 1)
    assert "Note:" not in said(stored)
    assert found["message"].partition(", in")[0] in (stored / "profiler-report.html").read_text()


def test_a_time_may_be_a_whole_number(stored):
    for path in stored.glob("framework/workers/*.json"):
        header = json.loads(path.read_text())
        path.write_text(json.dumps({**header, "first_pass": int(header["first_pass"])}))
    assert "Note:" not in said(stored)


def test_the_report_says_what_is_missing(stored):
    samples = max(stored.glob("system/incremental/*/*"))
    samples.write_bytes(samples.read_bytes()[:-9])
    (stored / "training_job_end.ts").unlink()
    manifest = json.loads((stored / "profile.json").read_text())
    (stored / "profile.json").write_text(json.dumps({**manifest, "hosts": {"a": [0], "far": [1]}}))
    for header in stored.glob("framework/workers/*.json"):
        if json.loads(header.read_text())["rank"] == 1:
            header.write_text("{")
    for text in (said(stored), (stored / "profiler-report.html").read_text()):
        for gap in ("has not ended", "A torn line", "host far are missing", "rank 1 are missing"):
            assert gap in text
        assert "Left out as damaged" in text


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("framework/workers/*.bin", lambda data: data + data),
        ("framework/workers/*.json", lambda data: data.replace(b'"notes"', b'"nodes"')),
        ("framework/workers/*.json", lambda data: data.replace(b"[]", b'[1, ""]')),
        ("profile.json", lambda _: b'{"version": 1, "began": "today", "hosts": null}'),
        ("framework/pevents/*/*", lambda data: data + b',{}\n 12\n,{"ph": "X"}'),
        ("system/incremental/*/*", lambda data: data + b'{"Value": 1, "Timestamp": 1e18}'),
    ],
)
def test_damage_is_passed_over(stored, tmp_path, files, damage):
    path = min(stored.glob(files))
    path.write_bytes(damage(path.read_bytes()))
    assert ("Note:" in report(stored, "--trace", tmp_path / "trace")) == ("pevents" not in files)


def test_samples_that_are_all_empty_are_no_profile(tmp_path):
    for path in write_samples(tmp_path, 1, cpu0=1).glob("system/*/*/*"):
        path.write_text("")
    refused = run(RINGFUSE, "report", tmp_path, "--trace", tmp_path / "trace")
    assert (refused.returncode, "holds no profile" in refused.stderr) == (1, True), refused.stderr


def test_what_is_no_profile_or_a_later_one_is_refused(stored, tmp_path):
    (stored / "profile.json").write_text('{"version": 2}')
    for arguments, cause in (
        ([tmp_path], "holds no profile"),
        ([stored], "has format 2"),
        ([stored / "profile.json"], "is a file"),
        ([stored, "-o", tmp_path / "x", "--trace", tmp_path / "x"], "both go to one file"),
        ([stored, "--rule", "Stragler"], "the nearest is Straggler"),
        ([stored, "--rule", "ProfilerReport", "Straggler_treshold=1"], "is Straggler_threshold"),
    ):
        refused = run(RINGFUSE, "report", *arguments)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr


def test_names_stay_text(tmp_path):
    folder = write_samples(tmp_path / MARKUP, 4, [MARKUP], cpu0=1)
    report(folder)
    page = (folder / "profiler-report.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page


@pytest.mark.full
@pytest.mark.alone  # On a busy machine the first finding is about that.
@pytest.mark.parametrize("width", [1280, 380])
def test_chromium_draws_it_with_no_error_and_no_request(tmp_path, width):
    from live_board import browser

    folder, debug = tmp_path / MARKUP, ["--debug", tmp_path / MARKUP]
    profile(folder, *PLANTED, "torch", "rank", 40, options=debug, SM_CURRENT_HOST=MARKUP)
    report(folder)
    with browser(width) as page:
        errors, requests = [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (folder / "profiler-report.html").as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.chart')].every(c => c.querySelector('svg'))"
        )
        assert page.locator("#findings h3").first.inner_text().startswith(f"Rank 1 on {MARKUP} is")
        assert MARKUP in page.locator(".legendtext").all_text_contents()
        assert page.locator("#learning .scatterlayer .js-line").count() == 1
        assert page.locator("img, a[href='x']").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (errors, len(requests)) == ([], 1), (requests, url)
