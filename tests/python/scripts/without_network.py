"""Runs a command beside an S3 server, in a network namespace that has nothing but loopback.

unshare --net python without_network.py FOLDER COMMAND...

Each host that any Python process then looks up or calls gets a line in FOLDER/addresses.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from s3_server import S3Server

AUDIT = """
import sys
def note(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open({path!r}, "a") as file:
        print(host, file=file)
sys.addaudithook(note)
"""

folder, command = Path(sys.argv[1]), sys.argv[2:]
assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
for name in "audit", "s3":
    (folder / name).mkdir()
(folder / "audit/sitecustomize.py").write_text(AUDIT.format(path=str(folder / "addresses")))
server = S3Server(folder / "s3")
try:
    inherited = {name: value for name, value in os.environ.items() if "PROXY" not in name.upper()}
    variables = {**inherited, **server.settings, "PYTHONPATH": str(folder / "audit")}
    sys.exit(subprocess.run(command, env=variables).returncode)
finally:
    server.close()
