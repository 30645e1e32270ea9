"""Taking turns between processes and hosts, by a lock that ends with its holder however that ends."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease

LEASE_SECONDS = 60  # all contenders must agree on it
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some Lustre and NFS mounts


@contextmanager
def locked(file: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock of that name. Without `wait`, raise `filelock.Timeout` if a living process has it.

    Without flock, filelock's own fallback is a marker that outlives a killed holder and stops every other host. A
    lease lapses once it is no longer renewed, which a contender can tell only by watching it for its whole length.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(file, blocking=wait, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            patience = -1 if wait else 1.5 * LEASE_SECONDS
            stack.enter_context(SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS, timeout=patience))
        yield
