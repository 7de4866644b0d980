"""The process between `intarsia lease` and its command.

A holder that is paused or killed can't stop its command. The keeper can: it stands outside the holder's
process group, adopts whatever the command leaves behind, and ends it all before the lease does.
"""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Mapping, Sequence

from intarsia import processes
from intarsia.control.refusals import RefusalError
from intarsia.control.state import leases, lifecycle
from intarsia.control.state.store import Store, make_file
from intarsia.processes import descendants

PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
AWAITED = {*PASSED_ON, signal.SIGCHLD}
_POLL_S, _MOST_GRACE_S = 0.1, 5


def keep(
    store: Store, lease: lifecycle.Lease, command: Sequence[str], environment: Mapping[str, str], holder: int
) -> int:
    """The command's exit status, as a shell gives it. `AWAITED` must be blocked."""
    group, grace_s = os.getpgrp(), min(lease.ttl_s / 8, _MOST_GRACE_S)
    os.setpgid(0, 0)
    descendants.adopt_orphans()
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
            child = processes.start_in_group(command, environment, group)
        except OSError as error:
            raise RefusalError("INVALID_ARGUMENT", f"Can't run {command[0]}: {error.strerror}.") from error
        try:
            while (status := descendants.reap().get(child.pid)) is None:
                _check(store, lease, 2 * grace_s)
                if os.getppid() != holder:
                    raise RefusalError("LEASE_EXPIRED", "Its holder has gone.")
                received = signal.sigtimedwait(AWAITED, min(_POLL_S, grace_s / 2))
                if received and received.si_signo in PASSED_ON:
                    with contextlib.suppress(PermissionError):
                        child.signal(received.si_signo)
            return shell_status(status)
        finally:
            descendants.stop_all(grace_s)
            lock.truncate(0)


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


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
