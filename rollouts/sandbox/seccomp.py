"""Filters of system calls, for what namespaces and resource limits leave open."""

import errno
import platform
import struct
from functools import cache

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each pair is a system call's number on each of `MACHINES`, in that order.
_CLONE, _CLONE3, _PRCTL, _FALLOCATE = (56, 220), (435, 435), (157, 167), (285, 47)
_FORKS = [(57, None), (58, None)]
_NAMESPACES = [(272, 97), (308, 268)]  # unshare and setns, which would give capabilities back
_KEYRINGS = [(248, 217), (249, 218), (250, 219)]  # they hold the host's secrets
_UNCOUNTED_MEMORY = [(319, 279), (29, 194), (68, 186), (64, 190), (425, 425), (447, 447)]
"""memfd_create, shmget, msgget, semget, io_uring_setup and memfd_secret."""
_NEW_USER_NAMESPACE, _SET_DEATH_SIGNAL = 0x10000000, 1
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _GIVE = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


@cache
def filter_of(may_start_processes: bool) -> bytes:
    column = list(MACHINES).index(platform.machine())
    refused: dict[tuple[int, int | None], int]
    refused = dict.fromkeys([*_NAMESPACES, *_KEYRINGS], errno.EPERM)
    refused |= dict.fromkeys([*_UNCOUNTED_MEMORY, _CLONE3], errno.ENOSYS)
    refused[_FALLOCATE] = errno.EOPNOTSUPP  # it would fill a disk faster than that is noticed
    if not may_start_processes:
        refused |= dict.fromkeys([_CLONE, *_FORKS], errno.EPERM)
    deny = (_GIVE, 0, 0, _FAIL | errno.EPERM)
    program = [  # a jump counts the instructions that it skips
        *((_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, MACHINES[platform.machine()]), deny),
        *((_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, 0x40000000), deny),  # the calls of x32
    ]
    for numbers, error in refused.items():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), (_GIVE, 0, 0, _FAIL | error)]
    by_first_argument = [
        (_CLONE, _IF_ANY_BIT, _NEW_USER_NAMESPACE),
        (_PRCTL, _IF_EQUAL, _SET_DEATH_SIGNAL),  # or a sandbox could outlive its worker
    ]
    allow = (_GIVE, 0, 0, _ALLOW)
    for call, test, value in by_first_argument:
        program += [(_IF_EQUAL, 0, 4, call[column]), (_LOAD, 0, 0, 16), (test, 0, 1, value)]
        program += [deny, allow]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, allow])
