"""`intarsia lease`: take a lease, renew it while a command runs, and give it back."""

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from intarsia import processes
from intarsia.control import machine
from intarsia.control.config import user_name
from intarsia.control.lease import keeper
from intarsia.control.refusals import RefusalError
from intarsia.control.state import leases, lifecycle
from intarsia.control.state.idempotency import Key
from intarsia.control.state.store import STATE_VARIABLE, Store
from intarsia.errors import InputError, summarize
from intarsia.processes import descendants

_TTL_S = 20
_FROM_TERMINAL = 0x80


def hold(
    folder: Path,
    resource_id: str,
    command: Sequence[str],
    ttl_s: float | None,
    on_wait: Callable[[RefusalError], None] | None,
) -> dict[str, Any]:
    """It queues if `on_wait` is given. This process must have no other threads or children."""
    if not shutil.which(command[0]):
        exists = "/" in command[0] and os.path.exists(command[0])  # noqa: PTH110
        why = "it is not executable" if exists else "there is no such program"
        raise InputError(f"Can't run {command[0]!r}: {why}. Write: intarsia lease cpu -- COMMAND")
    device, confinement = machine.confine(resource_id) if machine.is_device(resource_id) else (None, {})
    with contextlib.closing(Store(folder)) as store:
        lease = _take(store, resource_id, device, ttl_s, on_wait)
    environment = {
        **os.environ,
        **confinement,
        leases.LEASE_VARIABLE: lease.id,
        STATE_VARIABLE: str(folder),
        "INTARSIA_FENCING_TOKEN": str(lease.token),
    }
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.AWAITED)
    descendants.adopt_orphans()
    # SQLite's connections don't survive a fork, so each side opens its own.
    (reading, writing), holder = os.pipe(), os.getpid()
    child = processes.fork(lambda: _be_keeper(folder, lease, command, environment, holder, writing))
    os.close(writing)
    with contextlib.closing(Store(folder)) as store, os.fdopen(reading) as report:
        status = _renew_until_done(store, lease, child)
        # There are any only if the keeper was killed.
        descendants.stop_all(0)
        _release(store, lease)
        if failure := report.read():
            raise RefusalError(*json.loads(failure))
    return {"resource_id": resource_id, "fencing_token": lease.token, "exit_status": status}


def _take(
    store: Store,
    resource_id: str,
    device: machine.Local | None,
    ttl_s: float | None,
    on_wait: Callable[[RefusalError], None] | None,
) -> lifecycle.Lease:
    with store.transaction(durable=False):
        if device:
            lifecycle.register(store, resource_id, device.contract)
        resource = lifecycle.load(store, resource_id)
    if resource.lease and resource.lease.id == os.environ.get(leases.LEASE_VARIABLE):
        raise InputError(f"This already runs under a lease on {resource_id}, and would wait for itself.")
    ttl_s = ttl_s or min(_TTL_S, resource.contract.timing.max_ttl_s)
    # With no server running nobody reads the sensors. A run has them checked in any case.
    claim = leases.Claim(resource_id, Key(user_name(), None, None), ttl_s, needs_telemetry=False)
    granted = leases.reserve(store, claim, float("inf") if on_wait else 0, on_wait)
    with store.transaction(writes=False):
        return leases.owned(store, user_name(), granted["lease_id"])


def _be_keeper(
    folder: Path,
    lease: lifecycle.Lease,
    command: Sequence[str],
    environment: dict[str, str],
    holder: int,
    report: int,
) -> int:
    status = 1
    try:
        store = Store(folder)
        try:
            status = keeper.keep(store, lease, command, environment, holder)
        finally:
            if os.getppid() != holder:
                _release(store, lease)
    except Exception as error:
        refusal = error if isinstance(error, RefusalError) else RefusalError("UNAVAILABLE", summarize(error))
        os.write(report, json.dumps([refusal.code, refusal.message]).encode())
    return status


def _renew_until_done(store: Store, lease: lifecycle.Lease, child: processes.Process) -> int:
    while (status := child.status()) is None:
        received = signal.sigtimedwait(keeper.AWAITED, lease.ttl_s / 5)
        if received and received.si_signo in keeper.PASSED_ON and not _has_reached_command(received):
            child.signal(received.si_signo)
        # If this fails for long enough, the keeper stops the command and says why.
        with contextlib.suppress(RefusalError):
            leases.renew(store, lease.principal, lease.id)
    return keeper.shell_status(status)


def _has_reached_command(received: signal.struct_siginfo) -> bool:
    """The terminal sends Ctrl-C to the whole group, but a hang-up only to the session's leader."""
    return received.si_code == _FROM_TERMINAL and received.si_signo != signal.SIGHUP


def _release(store: Store, lease: lifecycle.Lease) -> None:
    with contextlib.suppress(RefusalError):
        leases.release(store, lease.principal, lease.id)
