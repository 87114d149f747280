"""Test hosts: the network namespaces of `tools/testhosts`."""

import contextlib
import os
import shutil
import subprocess
import sys

from job_support import eventually
from jobs import ROOT, succeed

TESTHOSTS = str(ROOT / "tools" / "testhosts")
NAME = {"TESTHOSTS": f"ringfuse{os.getpid()}"}

# Like ssh, it passes on neither the environment nor the directory.
SSH = f"""#!/bin/sh
echo "$*" >>"$0.log"
while case $1 in -[opi]) shift 2 ;; -*) shift ;; *) false ;; esac; do :; done
cd / && exec env -i PATH="$PATH" HOME="$HOME" TESTHOSTS={NAME["TESTHOSTS"]} '{TESTHOSTS}' "$@"
"""


@contextlib.contextmanager
def made_hosts(count=3, *rate):
    try:
        succeed(TESTHOSTS, "up", count, *rate, **NAME)
        yield
    finally:
        succeed(TESTHOSTS, "down", **NAME)


def configure(host, *commands):
    """Runs each of iproute2's commands on that host."""
    succeed(TESTHOSTS, host, " && ".join(commands), **NAME)


def add_docker_bridge(host):
    configure(
        host,
        "ip link add docker0 up type bridge",
        "ip address add 172.17.0.1/16 dev docker0",
        "ip link add inner up master docker0 type veth peer name outer",
        "ip link set outer up",
    )


def stand_in_for_ssh(folder):
    """Returns the variable with which a launcher finds it."""
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


SSHD = """
ListenAddress {host}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
PasswordAuthentication no
StrictModes no
UsePAM no
SetEnv HOME={folder}
"""


@contextlib.contextmanager
def real_ssh(folder, host):
    """Runs OpenSSH's server on a test host. Gives the variable with which a launcher calls it."""
    succeed("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    (folder / "sshd.conf").write_text(SSHD.format(folder=folder, host=host))
    options = f"-F /dev/null -i {folder}/key -o UserKnownHostsFile={folder}/known -o LogLevel=error"
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    (folder / "ssh").chmod(0o755)
    # It wants a folder in /run, which is private to this command.
    sshd = "mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec /usr/sbin/sshd -De"
    command, log = [TESTHOSTS, host, sshd, f"-f {folder}/sshd.conf"], folder / "sshd.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | NAME, stderr=file) as server,
    ):
        try:
            eventually(lambda: "Server listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield {"PATH": f"{folder}:{os.environ['PATH']}"}
        finally:
            server.terminate()


# Every frame on the bridge's ports, until its input ends.
CAPTURE = """
import select, socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)  # SO_RCVBUFFORCE
print(flush=True)
with open(sys.argv[1], "wb") as file:
    while wire in select.select([wire, sys.stdin], [], [])[0]:
        file.write(wire.recv(1 << 17))
assert wire.getsockopt(263, 6, 8)[4:] == bytes(4), "frames were dropped"  # PACKET_STATISTICS
"""


@contextlib.contextmanager
def captured_traffic(folder):
    """Gives bytes, which afterwards hold all that the test hosts have sent each other."""
    traffic, path = bytearray(), folder / "capture"
    command = [
        "ip",
        "netns",
        "exec",
        f"{NAME['TESTHOSTS']}-hub",
        sys.executable,
        "-c",
        CAPTURE,
        path,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as capture:
        assert capture.stdout.readline() == b"\n"
        yield traffic
    assert capture.returncode == 0
    traffic += path.read_bytes()
