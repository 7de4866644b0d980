"""The process between `intarsia lease` and its command.

A holder that is paused or killed can't stop its command. The keeper can: it stands outside the holder's
process group, adopts whatever the command leaves behind, and ends it all before the lease does.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from intarsia.control.lease import processes
from intarsia.control.refusals import RefusalError
from intarsia.control.state import leases, lifecycle
from intarsia.control.state.store import Store, make_file

PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
AWAITED = {*PASSED_ON, signal.SIGCHLD}
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_POLL_S, _MOST_GRACE_S = 0.1, 5


def keep(
    store: Store, lease: lifecycle.Lease, command: Sequence[str], environment: Mapping[str, str], holder: int
) -> int:
    """The command's exit status, as a shell gives it. `AWAITED` must be blocked."""
    group, grace_s = os.getpgrp(), min(lease.ttl_s / 8, _MOST_GRACE_S)
    os.setpgid(0, 0)
    adopt_orphans()
    store.resource_folder(lease.resource)
    with make_file(leases.command_lock(store, lease.resource)).open("r+b", buffering=0) as lock:
        while not _try_lock(lock.fileno()):
            _check(store, lease, 2 * grace_s)
            time.sleep(_POLL_S)
        _check(store, lease, 2 * grace_s)
        # If the keeper is killed too, what is left of the command holds the lock, or is found by this id.
        lock.write(lease.id.encode())
        os.set_inheritable(lock.fileno(), True)
        try:
            child = subprocess.Popen(
                command, env=environment, close_fds=False, process_group=group, preexec_fn=_enter
            )
        except OSError as error:
            raise RefusalError("INVALID_ARGUMENT", f"Can't run {command[0]}: {error.strerror}.") from error
        try:
            while (status := _reap().get(child.pid)) is None:
                _check(store, lease, 2 * grace_s)
                if os.getppid() != holder:
                    raise RefusalError("LEASE_EXPIRED", "Its holder has gone.")
                if (
                    received := signal.sigtimedwait(AWAITED, min(_POLL_S, grace_s / 2))
                ) and received.si_signo in PASSED_ON:
                    with contextlib.suppress(PermissionError):
                        os.kill(child.pid, received.si_signo)
            return shell_status(status)
        finally:
            stop_descendants(grace_s)
            lock.truncate(0)


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def stop_descendants(grace_s: float) -> None:
    deadline, asked = time.monotonic() + grace_s, set[int]()
    while left := processes.descendants():
        is_late = time.monotonic() > deadline
        for pid in left if is_late else left - asked:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        asked |= left
        time.sleep(0.01)
        _reap()


def shell_status(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _check(store: Store, lease: lifecycle.Lease, margin_s: float) -> None:
    with store.transaction(writes=False):
        current = lifecycle.find_lease(store, lease.id)
    if not current or current.ended or current.expires - margin_s < store.now():
        how = f"was {current.ended}" if current and current.ended not in (None, "expired") else "ran out"
        raise RefusalError(
            "LEASE_EXPIRED", f"The lease on {lease.resource} {how}, so the command was stopped."
        )


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _enter() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED)


def _reap() -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    return ended
