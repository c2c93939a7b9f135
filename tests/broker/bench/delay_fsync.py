"""Usage: delay_fsync.py SECONDS PROGRAM [ARGUMENT...]

Executes PROGRAM with each fsync and fdatasync delayed by SECONDS. Concurrent calls wait
concurrently. It uses seccomp user notification (Linux 5.19), so it works on static programs.
This is not Rust because those system calls need unsafe code.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import time

# The numbers of seccomp, fsync and fdatasync.
SYSTEM_CALLS = {"x86_64": (317, 74, 75), "aarch64": (277, 82, 83)}
PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER = 1
FLAG_NEW_LISTENER = 1 << 3
# Without it, a signal would restart the call and its delay.
FLAG_WAIT_KILLABLE_RECV = 1 << 5
BPF_LOAD, BPF_JUMP_IF_EQUAL, BPF_RETURN = 0x20, 0x15, 0x06
RET_ALLOW, RET_USER_NOTIF = 0x7FFF0000, 0x7FC00000
IOCTL_NOTIF_RECV, IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
NOTIFICATION_LEN = 80
NOTIF_FLAG_CONTINUE = 1


def install_filter() -> int:
    """Returns the descriptor that receives this process's calls. It is closed on exec."""
    seccomp, fsync, fdatasync = SYSTEM_CALLS[os.uname().machine]
    instructions = [
        (BPF_LOAD, 0, 0, 0),
        (BPF_JUMP_IF_EQUAL, 2, 0, fsync),
        (BPF_JUMP_IF_EQUAL, 1, 0, fdatasync),
        (BPF_RETURN, 0, 0, RET_ALLOW),
        (BPF_RETURN, 0, 0, RET_USER_NOTIF),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    flags = FLAG_NEW_LISTENER | FLAG_WAIT_KILLABLE_RECV
    listener = libc.syscall(seccomp, SET_MODE_FILTER, flags, program)
    if listener < 0:
        sys.exit(f"cannot install the seccomp filter: {os.strerror(ctypes.get_errno())}")
    return listener


def delay_calls(listener: int, process: int, delay: float) -> None:
    """Resumes each call `delay` seconds after it arrives, until the pidfd `process` exits."""
    waiting_calls = collections.deque()
    while True:
        timeout = max(0, waiting_calls[0][0] - time.monotonic()) if waiting_calls else None
        readable, _, _ = select.select([listener, process], [], [], timeout)
        if process in readable:
            return
        # ENOENT means that the calling thread was interrupted or killed.
        with contextlib.suppress(FileNotFoundError):
            if readable:
                notification = fcntl.ioctl(listener, IOCTL_NOTIF_RECV, bytes(NOTIFICATION_LEN))
                waiting_calls.append((time.monotonic() + delay, notification[:8]))
            while waiting_calls and waiting_calls[0][0] <= time.monotonic():
                _, call_id = waiting_calls.popleft()
                response = struct.pack("8sqiI", call_id, 0, 0, NOTIF_FLAG_CONTINUE)
                fcntl.ioctl(listener, IOCTL_NOTIF_SEND, response)


def main() -> None:
    listener, process = install_filter(), os.pidfd_open(os.getpid())
    if os.fork():
        os.execvp(sys.argv[2], sys.argv[2:])
    delay_calls(listener, process, float(sys.argv[1]))


main()
