"""Real servers for tests: on loopback, in temporary folders, stopped by their process id."""

import atexit
import contextlib
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import pytest

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def program(name, *folders):
    """A program's path, looked for in `folders` first. Without it the test is skipped or, in CI, fails."""
    path = shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


@functools.cache
def shared(kind):
    """One server of a kind for all the tests in this process, since some start slowly."""
    server = kind().__enter__()
    atexit.register(server.close)
    return server


class Server:
    """`stop()` and `kill()` keep the folder and the port, for another `start()`. `close()` removes the folder."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="nbtasks-"))  # short enough for a Unix socket
        self.port = free_port()
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()

    def _spawn(self, command, **options):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,
                **options,
            )

    def _accepts(self):
        return is_listening(self.port)

    def start(self):
        self.process = self._launch()
        deadline = time.monotonic() + 120
        while not self._accepts():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                log = (self.folder / "log").read_text(errors="replace")
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log[-3000:]}")
            time.sleep(0.01)
        return self

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
        self.kill()

    def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


class RedisServer(Server):
    """With `user`, an ACL user with `keys`, no admin commands and no channels. REDIS_SERVER names another program."""

    def __init__(
        self,
        *,
        password=None,
        user=None,
        unix=False,
        tls=False,
        append_only=False,
        maxmemory=None,
        options=(),
        keys="~*",
    ):
        binary = program(os.environ.get("REDIS_SERVER", "redis-server"))
        super().__init__()
        self.command = [binary, "--bind", LOOPBACK, "--save", "", *options]
        login = f"{quote(user or '', safe='')}:{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{login}{LOOPBACK}:{self.port}/0"
        if user:
            self.command += ["--user", "default", "off", "--user", user, "on", f">{password}", keys, "resetchannels"]
            self.command += ["+@all", "-@admin", "-@dangerous", "+info"]
        elif password:
            self.command += ["--requirepass", password]
        if append_only:
            self.command += ["--appendonly", "yes", "--appendfsync", "always"]
        if maxmemory:
            self.command += ["--maxmemory", maxmemory]
        if unix:
            self.command += ["--unixsocket", self.folder / "socket"]
            self.url = f"unix://{login}{self.folder}/socket"
        if tls:
            certificate, key = make_certificate(self)
            self.command += ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
            self.url = f"rediss://{login}{LOOPBACK}:{self.port}/0?ssl_ca_certs={certificate}"
        self.command += ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]

    def _launch(self):
        return self._spawn(self.command)


def make_certificate(server):
    """Its own authority, for the loopback address."""
    certificate, key = server.folder / "certificate.pem", server.folder / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test -addext"
    names = f"subjectAltName=IP:{LOOPBACK}"
    server._spawn([program("openssl"), *request.split(), names, "-keyout", key, "-out", certificate]).wait()
    return certificate, key


class RabbitServer(Server):
    """It listens with TLS too, at `tls_url`."""

    def __init__(self, port=None):
        # Debian's command on the PATH is a wrapper that insists on its own user and folders.
        self.binary, self.epmd_binary = program("rabbitmq-server", "/usr/lib/rabbitmq/bin"), program("epmd")
        super().__init__()
        self.port, tls_port, (certificate, key) = port or self.port, free_port(), make_certificate(self)
        self.url = f"amqp://guest:guest@{LOOPBACK}:{self.port}//"
        self.tls_url = f"amqps://guest:guest@{LOOPBACK}:{tls_port}//?ssl_ca_certs={certificate}"
        self.tls_port, self.epmd = tls_port, None
        (self.folder / "plugins").write_text("[].\n")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {LOOPBACK}:{self.port}\nlisteners.ssl.1 = {LOOPBACK}:{tls_port}\n"
            f"ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\nssl_options.verify = verify_none\n"
        )
        self.environment = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }

    def _accepts(self):
        return super()._accepts() and is_listening(self.tls_port)

    def _launch(self):
        # Left to Erlang, the port mapper would be a daemon that outlives the test.
        self.epmd = self._spawn([self.epmd_binary], env=self.environment)
        return self._spawn([self.binary], env=self.environment)

    def control(self, *words):
        """Run `rabbitmqctl` on this server, and return the lines that it prints."""
        command = [program("rabbitmqctl", str(Path(self.binary).parent)), "--silent", *map(str, words)]
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    @contextlib.contextmanager
    def memory_alarm(self):
        self.control("set_vm_memory_high_watermark", 0)
        try:
            yield
        finally:
            self.control("set_vm_memory_high_watermark", 0.4)

    @contextlib.contextmanager
    def frozen(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def kill(self):
        super().kill()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()
            self.epmd = None


class PostgresServer(Server):
    """Its user and its database are both `postgres`, with no password."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to leave

    def __init__(self):
        self.programs = Path(program("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))).parent
        super().__init__()
        self.url = f"postgresql://postgres@{LOOPBACK}:{self.port}/postgres"
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)

    def _launch(self):
        if not (self.folder / "data").exists():
            options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
            self._spawn([self.programs / "initdb", *options], user=self.user).wait()
        options = ["-D", "data", "-F", "-h", LOOPBACK, "-p", self.port, "-k", self.folder]
        return self._spawn([self.programs / "postgres", *options], user=self.user)

    def _accepts(self):
        check = [self.programs / "pg_isready", "-q", "-h", LOOPBACK, "-p", str(self.port), "-U", "postgres"]
        return subprocess.run(check).returncode == 0

    def close(self):
        self.stop()  # a kill would leave its shared memory behind
        super().close()
