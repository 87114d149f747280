"""Gives a job's processes their host's view of the machine. It is run by its path, and stays small.

With two arguments it makes a mount namespace, in which they are /opt/ml and /etc/hosts, and keeps
that until its input ends. With none it is a rank of the launcher, and becomes the job's process.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import signal
import sys

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_PR_SET_PDEATHSIG = 1
# A process that is no rank of an MPI job must not take its starter for one.
_OF_THE_LAUNCHER = (
    *("OMPI_COMM_WORLD_", "PMIX_", "PMI_", "SLURM_STEP_NUM_TASKS", "RINGFUSE_AGENT"),
    *(f"HOROVOD_{scope}{what}" for scope in ("", "LOCAL_", "CROSS_") for what in ("RANK", "SIZE")),
)

_libc = ctypes.CDLL(None, use_errno=True)


def _system(name: str, *arguments: object) -> None:
    encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    if getattr(_libc, name)(*encoded) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, flags: int = _MS_BIND | _MS_REC, kind: str = "") -> None:
    _system("mount", source, target, kind, ctypes.c_ulong(flags), None)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _system("unshare", _CLONE_NEWNS)
    except PermissionError:
        _system("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        identity = {
            "setgroups": "deny",
            "uid_map": f"{user} {user} 1",
            "gid_map": f"{group} {group} 1",
        }
        for name, text in identity.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", _MS_REC | _MS_SLAVE)


def _add_ml_to_opt() -> None:
    """The real /opt stays as it is, behind one that shows all its entries."""
    real = f"/proc/self/fd/{os.open('/opt', os.O_RDONLY)}"
    _mount("tmpfs", "/opt", 0, "tmpfs")
    for entry in os.scandir(real):
        path = f"/opt/{entry.name}"
        if entry.is_symlink():
            os.symlink(os.readlink(entry), path)
        else:
            (os.mkdir if entry.is_dir() else os.mknod)(path)
            _mount(entry.path, path)
    os.mkdir("/opt/ml")


def hold(base: str, hosts_file: str) -> None:
    try:
        _unshare()
        _mount(hosts_file, "/etc/hosts")
        if not os.path.isdir("/opt/ml"):
            _add_ml_to_opt()
        _mount(base, "/opt/ml")
    except OSError as error:
        print(error.strerror)
    else:
        print(flush=True)
        sys.stdin.read()


def _join_namespaces(holder: int) -> None:
    for kind in ("user", "mnt"):
        theirs = f"/proc/{holder}/ns/{kind}"
        if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
            _system("setns", os.open(theirs, os.O_RDONLY), 0)
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # New credentials may have cleared it.


def become_process() -> None:
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    with open(int(os.environ.pop("RINGFUSE_CALL")), "r+b") as file:
        file.seek(0)
        hosts, processes, is_rank = marshal.load(file)
        file.truncate(0)
    host_name, command, own_variables = processes[rank]
    holder, folder, host_variables = hosts[host_name]
    if holder:
        _join_namespaces(holder)
    os.chdir(folder)
    kept = {k: v for k, v in os.environ.items() if is_rank or not k.startswith(_OF_THE_LAUNCHER)}
    variables = {**kept, **host_variables, **own_variables, "RINGFUSE_JOB_PID": str(os.getpid())}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    hold(*sys.argv[1:]) if sys.argv[1:] else become_process()
