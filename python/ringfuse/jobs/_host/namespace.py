"""Makes the mount namespace that gives a job's processes their host's view of the machine.

It is run by its path, and stays small. Its arguments become /opt/ml, /etc/hosts and, unless empty,
a folder whose `root` shows the whole machine read-only. It says why it could not, or else prints
an empty line and keeps the namespace until its input ends.
"""

from __future__ import annotations

import ctypes
import os
import sys

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_RDONLY = 0x1
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_LOCKED = {b"nosuid": 0x2, b"nodev": 0x4, b"noexec": 0x8}  # A user namespace may not drop these.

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


def _show_read_only(view: str) -> None:
    """All of it, so that a relative link within a channel still leads where it did."""
    _mount("tmpfs", view, 0, "tmpfs")
    os.mkdir(root := f"{os.path.realpath(view)}/root")
    _mount("/", root)
    with open("/proc/self/mountinfo", "rb") as table:
        mounts = dict(line.split(b" ")[4:6] for line in table)
    for escaped, options in mounts.items():
        point = os.fsdecode(escaped.decode("unicode_escape").encode("latin-1"))
        if f"{point}/".startswith(f"{root}/"):
            try:
                kept = sum(_LOCKED.get(option, 0) for option in options.split(b","))
                _mount("", point, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)
            except OSError:
                # One that is hidden, or out of this user's reach, does no harm.
                if os.path.ismount(point) and os.access(point, os.X_OK):
                    raise


def hold(base: str, hosts_file: str, view: str) -> None:
    try:
        _unshare()
        if view:
            _show_read_only(view)
        _mount(hosts_file, "/etc/hosts")
        if not os.path.isdir("/opt/ml"):
            _add_ml_to_opt()
        _mount(base, "/opt/ml")
    except OSError as error:
        print(error.strerror)
    else:
        print(flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    hold(*sys.argv[1:])
