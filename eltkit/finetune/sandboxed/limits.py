"""What a process gives up, for good, before it runs a response or its tests.

It keeps only the system calls that computing and importing need. So it cannot start a process or a thread, touch
another process, open a socket, or leave anything behind for the next response. A limit on processes alone would not
do, since the kernel does not hold root to it.
"""

from __future__ import annotations

import ctypes
import errno
import os
import resource

ALLOWED_CALLS = """
    read readv pread64 write writev lseek close open openat getdents64 readlink readlinkat getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2
    brk mmap mremap munmap mprotect madvise futex getrandom getpid gettid sysinfo uname
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
"""
MOST_OPEN_FILES = 64
WALL_FACTOR = 4  # seconds on the clock for each of CPU time, so that a busy machine fails no response

# From seccomp.h and prctl.h.
SCMP_ACT_ERRNO = 0x0005_0000
SCMP_ACT_ALLOW = 0x7FFF_0000
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
SECCOMP_MODE_FILTER = 2
INSTRUCTION_BYTES = 8


class Filter(ctypes.Structure):
    _fields_ = [("instructions", ctypes.c_ushort), ("code", ctypes.c_char_p)]


def compile_filter() -> Filter:
    """By libseccomp, which knows this machine's numbers for the calls. Every other call fails with EPERM."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(SCMP_ACT_ERRNO | errno.EPERM))
    for name in ALLOWED_CALLS.split():
        seccomp.seccomp_rule_add(rules, SCMP_ACT_ALLOW, seccomp.seccomp_syscall_resolve_name(name.encode()), 0)
    with open(os.memfd_create("filter"), "w+b") as file:
        seccomp.seccomp_export_bpf(rules, file.fileno())
        file.seek(0)
        code = file.read()
    return Filter(len(code) // INSTRUCTION_BYTES, code)


class Limits:
    def __init__(self, cpu_seconds: int, megabytes: int) -> None:
        self.wall_seconds = WALL_FACTOR * cpu_seconds
        self.resources = {
            resource.RLIMIT_CPU: cpu_seconds,
            resource.RLIMIT_AS: megabytes * 2**20,
            resource.RLIMIT_NOFILE: MOST_OPEN_FILES,
        }
        self.filter = compile_filter()
        self.prctl = ctypes.CDLL(None).prctl

    def impose(self, *kept: int) -> None:
        """Of the open files, only those that are `kept` stay. All that is printed is dropped."""
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in 0, 1, 2:
            os.dup2(null, descriptor)
        for descriptor in set(range(3, MOST_OPEN_FILES)) - set(kept):
            os.closerange(descriptor, descriptor + 1)
        for name, most in self.resources.items():
            resource.setrlimit(name, (most, most))
        self.prctl(PR_SET_DUMPABLE, 0)  # a crash must not reach the machine's handler of core dumps
        if self.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.byref(self.filter)):
            raise OSError("the kernel refused the filter of system calls")
