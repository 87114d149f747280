"""A job's log as CloudWatch Logs would give it.

The SDK waits for a stream for each host. The log is one file, so the first stream has all of it.
It has no times either: an event's is the job's start, plus a millisecond for each block before it.
A reader that resumes from a time then skips little.
"""

from __future__ import annotations

import itertools
from typing import Any, BinaryIO

from ...._job_store.errors import BadRequest
from ...._job_store.records import ENDINGS, Record, find_record, job_names

_GROUP = "/aws/sagemaker/TrainingJobs"
_BLOCK_BYTES = 1 << 16
_MOST_EVENTS = 10_000


class NotFound(BadRequest):
    code = "ResourceNotFoundException"


def _start_of(record: Record) -> int:
    return int(1000 * record.status()["CreationTime"])


def _streams_of(name: str) -> list[str]:
    record = find_record(name)
    return [f"{name}/{host}-{_start_of(record) // 1000}" for host in record.request().hosts]


def _check_group(params: dict[str, Any]) -> None:
    if params.get("logGroupName") != _GROUP:
        raise NotFound(f"the only log group is {_GROUP}")


def _describe_streams(params: dict[str, Any]) -> dict[str, Any]:
    _check_group(params)
    prefix = params.get("logStreamNamePrefix", "")
    jobs = [name for name in sorted(job_names()) if f"{name}/".startswith(prefix[: len(name) + 1])]
    streams = (each for name in jobs for each in _streams_of(name) if each.startswith(prefix))
    return {"logStreams": [{"logStreamName": each} for each in streams]}


def _seek_line(log: BinaryIO, offset: int) -> None:
    """To the first that starts at the offset or later."""
    if offset > 0:
        log.seek(offset - 1)
        log.readline()


def _get_events(params: dict[str, Any]) -> dict[str, Any]:
    _check_group(params)
    stream = params["logStreamName"]
    name = stream.partition("/")[0]
    if name not in job_names() or stream not in (streams := _streams_of(name)):
        raise NotFound(f"there is no log stream {stream}")
    record, token = find_record(name), params.get("nextToken", "f/0").removeprefix("f/")
    if not token.isdecimal():
        raise BadRequest("nextToken must be a nextForwardToken")
    start, has_ended = _start_of(record), record.status()["TrainingJobStatus"] in ENDINGS
    offset = max(int(token), (params.get("startTime", 0) - start) * _BLOCK_BYTES)
    events = []
    with record.log.open("rb") as log:
        _seek_line(log, offset)
        offset = log.tell()
        most = params.get("limit", _MOST_EVENTS) if stream == streams[0] else 0
        for line in itertools.islice(log, most):
            if not (line.endswith(b"\n") or has_ended):
                break
            time, text = start + offset // _BLOCK_BYTES, line.decode(errors="replace")
            events.append({"timestamp": time, "ingestionTime": time, "message": text.rstrip("\n")})
            offset += len(line)
    return {"events": events, "nextForwardToken": f"f/{offset}"}


ANSWERS = {"DescribeLogStreams": _describe_streams, "GetLogEvents": _get_events}
