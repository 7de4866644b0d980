"""Shutting a process in, as any user may: Landlock for files and other processes, seccomp for the rest."""

import ctypes
import errno
import functools
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_NEW_PRIVILEGES, _CAPABILITIES_V3, _OVERRIDE_FILE_MODES = 38, 0x20080522, 1 << 1

# From linux/landlock.h. System calls from 424 on have one number on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _REMOVE_FOLDER, _REMOVE_FILE = (1 << n for n in range(6))
_MAKE_FOLDER, _MAKE_FILE, _MOVE, _TRUNCATE, _CONTROL_DEVICE = (1 << n for n in (7, 8, 13, 14, 15))
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONTROL_DEVICE
_READ = _EXECUTE | _READ_FILE | _READ_FOLDER
# No links or pipes, which would mislead or block whoever reads the results.
_WRITE = _READ | _ON_FILES | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FOLDER | _MAKE_FILE | _MOVE
_RIGHTS_IN_VERSION = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
_VERSION_WITH_TRUNCATE, _VERSION_WITH_SCOPES, _SOCKETS_AND_SIGNALS = 3, 6, 0b11

# From seccomp.h.
_ALLOW, _RETURN_ERRNO, _NOT_EQUAL, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 1, 7
_REFUSED = """connect accept accept4 io_uring_setup ptrace process_vm_readv process_vm_writev perf_event_open
    bpf unshare setns keyctl add_key request_key shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop
    semtimedop semctl mq_open mq_unlink inotify_add_watch fanotify_init syslog"""
# Landlock doesn't cover files' attributes, and a process that left its group would outlive the judge.
# Build tools make these calls and stop if they fail, so they succeed and do nothing.
_IGNORED = """chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat setxattr
    lsetxattr fsetxattr removexattr lremovexattr fremovexattr setsid setpgid"""
# fchmodat2, setxattrat, removexattrat and file_setattr, which an older libseccomp has no names for.
_IGNORED_NUMBERS = (452, 463, 466, 469)


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Access:
    """Files, or folders with all that is below them. Of a `listable` folder, only the names can be read."""

    readable: Sequence[str]
    listable: Sequence[str]
    writable: Sequence[str]


def obstacle() -> str:
    """Why no process can be confined here, or nothing."""
    if sys.platform != "linux":
        return "this is not Linux"
    try:
        _landlock_version()
    except OSError as error:
        return f"Landlock, which came with Linux 5.13, is missing or switched off ({error.strerror})"
    try:
        _libseccomp()
    except OSError:
        return "libseccomp is not installed"
    return ""


def confine(access: Access) -> None:
    """For good, and for its children too. The process must have only one thread. Raises `OSError`."""
    version = _landlock_version()
    _checked(_LIBC.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _restrict_files(access, version)
    _drop_capabilities()
    _filter_calls(_rules(version))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def _call(*arguments: int | bytes | None) -> int:
    return _checked(_LIBC.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _landlock_version() -> int:
    return _call(_CREATE_RULESET, None, 0, 1)


@functools.cache
def _libseccomp() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _restrict_files(access: Access, version: int) -> None:
    """Landlock also keeps the process from the memory and the environment of every process outside."""
    known = (1 << _RIGHTS_IN_VERSION[min(version, max(_RIGHTS_IN_VERSION))]) - 1
    handled = struct.pack("QQQ", known, 0, _SOCKETS_AND_SIGNALS if version >= _VERSION_WITH_SCOPES else 0)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    grants = ((access.readable, _READ), (access.listable, _READ_FOLDER), (access.writable, _WRITE))
    for paths, rights in grants:
        for path in filter(os.path.exists, paths):
            granted = rights & known if Path(path).is_dir() else rights & known & _ON_FILES
            descriptor = os.open(path, os.O_PATH)
            _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", granted, descriptor), 0)
            # /proc forgets an entry that nobody holds, and the rule with it.
            if not path.startswith("/proc/"):
                os.close(descriptor)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _drop_capabilities() -> None:
    """Root keeps only its way past files' modes, since another user may own the Python that it runs."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    _checked(_LIBC.capget(header, sets))
    kept = sets[0] & _OVERRIDE_FILE_MODES
    _checked(_LIBC.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _rules(version: int) -> Iterator[tuple[str | int, int, _Condition | None]]:
    """A system call, the error that it gets, and when."""
    yield from ((name, errno.EPERM, None) for name in _REFUSED.split())
    yield from ((name, 0, None) for name in _IGNORED.split())
    yield from ((number, 0, None) for number in _IGNORED_NUMBERS)
    yield "prlimit64", errno.EPERM, _Condition(0, _NOT_EQUAL, 0)
    # CUDA makes a local socket when it starts. Only a datagram could be sent without connecting.
    for name in ("socket", "socketpair"):
        yield name, errno.EPERM, _Condition(0, _NOT_EQUAL, socket.AF_UNIX)
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            yield name, errno.EPERM, _Condition(1, _MASKED_EQUAL, 0xF, kind)
    if version < _VERSION_WITH_TRUNCATE:
        yield from (("truncate", errno.EPERM, None), ("openat2", errno.ENOSYS, None))
        for name, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                truncates = _Condition(flags, _MASKED_EQUAL, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC)
                yield name, errno.EPERM, truncates
    if version < _VERSION_WITH_SCOPES:
        yield from ((name, errno.EPERM, None) for name in ("tkill", "pidfd_send_signal"))
        for name in ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            yield name, errno.EPERM, _Condition(0, _NOT_EQUAL, os.getpid())


def _filter_calls(rules: Iterable[tuple[str | int, int, _Condition | None]]) -> None:
    def check(result: int) -> None:
        if result < 0:
            raise OSError(-result, os.strerror(-result))

    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    for call, error, condition in rules:
        number = call if isinstance(call, int) else library.seccomp_syscall_resolve_name(call.encode())
        # Not every processor has every call.
        if number >= 0:
            conditions = (1, ctypes.byref(condition)) if condition else (0, None)
            check(library.seccomp_rule_add_array(context, _RETURN_ERRNO | error, number, *conditions))
    check(library.seccomp_load(context))
