"""TLS 1.3 for a channel between hosts. The agent knows the launcher by its certificate's hash."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import socket
import ssl
import tempfile
import threading

_LARGEST_READ = 1 << 18
_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 15,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_KEEPCNT: 6,
}
# Keepalives pause while data is unacknowledged. An agent may wait longer, for a slow terminal.
_LAUNCHERS_OPTIONS = {socket.TCP_USER_TIMEOUT: 45_000}


class TlsStream:
    """An `SSLSocket` must not be read and written by two threads at once, and this may be."""

    def __init__(self, link: socket.socket, context: ssl.SSLContext) -> None:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        for option, value in {**_OPTIONS, **(_LAUNCHERS_OPTIONS if is_server else {})}.items():
            link.setsockopt(socket.IPPROTO_TCP, option, value)
        self._link, self._incoming, self._outgoing = link, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._lock = threading.Lock()
        self._session = context.wrap_bio(self._incoming, self._outgoing, is_server)
        while not self._advance_handshake():
            self._fill()

    def peer_fingerprint(self) -> str:
        return hashlib.sha256(self._session.getpeercert(binary_form=True) or b"").hexdigest()

    def recv(self, size: int) -> bytes:
        while True:
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                return self._session.read(size)
            self._fill()

    def sendall(self, data: bytes) -> None:
        with self._lock:
            self._session.write(data)
            records = self._outgoing.read()
        self._link.sendall(records)

    def _advance_handshake(self) -> bool:
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._link.sendall(self._outgoing.read())
        return True

    def _fill(self) -> None:
        if not (records := self._link.recv(_LARGEST_READ)):
            raise ConnectionError("the other end has closed the connection")
        with self._lock:
            self._incoming.write(records)


def connect(link: socket.socket, fingerprint: str) -> TlsStream:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # It is pinned instead.
    stream = TlsStream(link, context)
    if stream.peer_fingerprint() != fingerprint:
        raise ConnectionError("the other end is not this job's launcher")
    return stream


def new_server_context() -> tuple[ssl.SSLContext, str]:
    """With a key that is made for this job. Also returns the certificate's fingerprint."""
    # Here, since an agent needs only the standard library.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ringfuse")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now)
        .not_valid_after(now + datetime.timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    with tempfile.TemporaryFile() as file:  # `ssl` reads keys only from files. This has no name.
        file.write(certificate.public_bytes(pem))
        file.write(key.private_bytes(pem, form, serialization.NoEncryption()))
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context, certificate.fingerprint(hashes.SHA256()).hex()
