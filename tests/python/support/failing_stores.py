"""Stores that fail now and then: a proxy that cuts S3's connections, and a disk that fills up."""

import contextlib
import random
import socket
import threading
from urllib.parse import urlparse

from jobs import needs_root, succeed


def _in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


@contextlib.contextmanager
def cutting_proxy(endpoint, should_cut):
    """Gives its own endpoint. `should_cut(data, is_reply)` is asked about each piece."""

    def pass_on(source, sink, is_reply):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not should_cut(data, is_reply):
                sink.sendall(data)
        for link in source, sink:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        source.close()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                caller = listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", urlparse(endpoint).port))
                _in_thread(pass_on, caller, server, False)
                _in_thread(pass_on, server, caller, True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_thread(serve)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def small_disk(folder, size="64k"):
    needs_root()
    folder.mkdir()
    succeed("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder)
    try:
        yield folder
    finally:
        succeed("umount", "-l", folder)


def fill(folder):
    with open(folder / "ballast", "wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 16))


@contextlib.contextmanager
def disk_that_fills_up(folder):
    chance, is_over = random.Random(0), threading.Event()

    def fill_and_empty():
        while not is_over.wait(chance.uniform(1, 3)):
            fill(folder)
            is_over.wait(chance.uniform(0, 1))
            (folder / "ballast").unlink()

    with small_disk(folder, "16m"):
        (thread := threading.Thread(target=fill_and_empty)).start()
        try:
            yield folder
        finally:
            is_over.set()
            thread.join()
