"""How an agent calls its launcher. `server.py` is the other end."""

from __future__ import annotations

import hashlib
import os
import socket
import sys

from ..._base.procfs import is_same_user
from ..channel import HANDSHAKE_SECONDS, TOKEN_BYTES, Channel


def call_launcher(contact: str) -> Channel:
    token = os.urandom(TOKEN_BYTES)
    os.write(1, f"ringfuse-agent {hashlib.sha256(token).hexdigest()}\n".encode())
    return _call_over_tls(token, *contact.split(",")) if "," in contact else _call(token, contact)


def _call(token: bytes, name: str) -> Channel:
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(f"\0{name}")
        link.sendall(token)
    except OSError as error:
        sys.exit(f"{socket.gethostname()} cannot reach the launcher on the same host ({error})")
    if not is_same_user(link):
        sys.exit("the launcher has gone, and another user's process has taken its socket")
    return Channel(link)


def _call_over_tls(token: bytes, fingerprint: str, port: str, *addresses: str) -> Channel:
    from .. import tls  # Here, since a job on one machine does not need it.

    failures = []
    for address in (*addresses, *os.environ.get("SSH_CONNECTION", "").split()[:1]):
        try:
            link = socket.create_connection((address, int(port)), HANDSHAKE_SECONDS)
            stream = tls.connect(link, fingerprint)
            stream.sendall(token)
            return Channel(link, stream)
        except OSError as error:
            failures.append(f"{address}:{port} ({error})")
    sys.exit(f"{socket.gethostname()} cannot reach the launcher at {', '.join(failures)}")
