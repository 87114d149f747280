"""`ringfuse tensorboard`: a live view of a job's event files."""

from __future__ import annotations

import argparse
import signal
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serves TensorBoard on loopback, and follows the store as it changes."
    parser.add_argument("source", metavar="NAME|URI", help="a job, a folder or an s3:// URI")
    parser.add_argument("--port", type=int, help="default: the first free one from 6010 on")
    parser.add_argument("--until-eof", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..._job_store.queries import synced_uri
    from .server import serving

    if not 0 <= (options.port or 0) < 1 << 16:
        raise ValueError(f"the port must be from 0 to 65535, not {options.port}")
    uri = synced_uri(options.source, "tensorboard")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the local copy is removed.
    with serving(uri, options.port) as url:
        print(f"TensorBoard for {uri} is at {url}", flush=True)
        if options.until_eof:
            sys.stdin.read()
        else:
            signal.pause()
    return 0
