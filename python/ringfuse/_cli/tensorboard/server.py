"""Serves TensorBoard on loopback, with a page that reloads its charts when the store has news."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._base.optional import require
from ..._base.threads import in_thread
from ...jobs._api.viewing import Follower

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_LOAD = 3  # TensorBoard looks at its files once a second.
# Not TensorBoard's 6006: Open MPI 4 takes ports to 6009 for X displays, and waits for an answer.
_PORTS = range(6010, 6106)

# TensorBoard's own reloading is off at first, and cannot be set below 30 seconds.
_SCRIPT = b"""
let shown = "";
setInterval(async () => {
  if (document.hidden) return;
  const news = await fetch("ringfuse/news").then(answer => answer.text(), () => shown);
  const button = document.querySelector("app-header-reload button:not([disabled])");
  if (news !== shown && button) {
    shown = news;
    button.click();
  }
}, 500);
"""


class _LivePage:
    """WSGI middleware around TensorBoard's application."""

    def __init__(self) -> None:
        self.last_change = 0.0

    def around(self, application: Any) -> Any:
        from werkzeug import Request, Response

        @Request.application
        def live(request: Request) -> Any:
            if request.path == "/ringfuse/live.js":
                return Response(_SCRIPT, mimetype="text/javascript")
            if request.path == "/ringfuse/news":  # It keeps changing while TensorBoard may load.
                return Response(
                    str(math.floor(min(time.time(), self.last_change + _SECONDS_TO_LOAD)))
                )
            if request.path not in ("/", "/index.html"):
                return application
            page = Response.from_app(application, {**request.environ, "HTTP_ACCEPT_ENCODING": ""})
            page.set_data(page.get_data() + b'<script src="ringfuse/live.js"></script>')
            return page

        return live


@contextlib.contextmanager
def serving(uri: str, port: int | None) -> Iterator[str]:
    """Gives the page's URL. With no port, it takes the first free one of `_PORTS`."""
    program = require("tensorboard.program", "ringfuse tensorboard")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ringfuse-tensorboard-") as folder:
        follower, page = Follower(uri, Path(folder)), _LivePage()
        follower.catch_up()
        board = program.TensorBoard(
            server_class=lambda application, flags: _bind(program, page.around(application), flags)
        )
        board.configure(
            logdir=folder, host="127.0.0.1", port=port, reload_interval=1, reload_multifile=True
        )
        try:
            url = board.launch()
        except program.TensorBoardServerException as error:
            raise OSError(error.msg) from None
        in_thread(_follow, follower, page)
        yield url


def _bind(program: Any, application: Any, flags: Any) -> Any:
    if flags.port is not None:
        return program.WerkzeugServer(application, flags)
    for port in _PORTS:
        flags.port = port
        with contextlib.suppress(program.TensorBoardPortInUseError):
            return program.WerkzeugServer(application, flags)
    raise OSError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free; choose one with --port")


def _follow(follower: Follower, page: _LivePage) -> None:
    failures = 0
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        try:
            if follower.catch_up():
                page.last_change = time.time()
            failures = 0
        except (OSError, ValueError) as error:
            failures += 1
            if failures == 3:  # One may just mean that a file was replaced while it was read.
                print(f"ringfuse tensorboard: {error}; still trying", file=sys.stderr)
