"""What faults are made with: a loopback proxy that cuts connections, and a disk that can be filled."""

import contextlib
import os
import resource
import socket
import subprocess
import threading

from tests.support.servers import LOOPBACK


class Proxy:
    """In front of a server on this machine."""

    def __init__(self, port):
        self.replies_to_lose = 0
        self._listener = socket.create_server((LOOPBACK, 0))
        self._sockets = set()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=[near, port], daemon=True).start()

    def _connect(self, near, port):
        with contextlib.suppress(OSError), near, socket.create_connection((LOOPBACK, port)) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(near)
            replies = threading.Thread(target=self._pass_on, args=[far, near, True], daemon=True)
            replies.start()
            self._pass_on(near, far, False)
            replies.join()
        self._sockets.discard(near)

    def _pass_on(self, source, target, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_reply and self.replies_to_lose > 0:
                    self.replies_to_lose -= 1
                    break
                target.sendall(data)
        _hang_up(source, target)

    def cut(self):
        _hang_up(*self._sockets.copy())

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Disk:
    """A folder with a small file system of its own, where this user may mount one."""

    def __init__(self, folder, megabytes):
        self.folder = folder
        folder.mkdir(0o700)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tmpfs", folder]
        self.is_mounted = subprocess.run(mount, capture_output=True).returncode == 0

    @contextlib.contextmanager
    def full(self, pids=()):
        """With no file system to fill, these processes may write nothing past a file's first megabyte."""
        if not self.is_mounted:
            _limit_files(pids, 1 << 20)
            yield
            _limit_files(pids, resource.RLIM_INFINITY)
            return
        with open(self.folder / "filler", "wb", buffering=0) as filler:
            os.unlink(filler.name)
            for size in 1 << 22, 1 << 12:
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
            yield

    def close(self):
        if self.is_mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)


def _limit_files(pids, size):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
