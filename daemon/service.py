"""The daemon as a process in the foreground: its socket, its signals and its config file."""

import contextlib
import logging
import signal
from collections.abc import Callable

from profiler_daemon import __version__
from profiler_daemon.collectors.base import Roots
from profiler_daemon.config import loader
from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.listener import Listener
from profiler_daemon.daemon.server import Server
from profiler_daemon.daemon.supervisor import Supervisor, is_journal, start_logging
from profiler_daemon.errors import ProfilerError

log = logging.getLogger(__name__)


def serve(config: str | None, path: str | None, roots: Roots | None = None) -> None:
    """`path` overrides the config's socket, and a socket from systemd overrides both."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    start_logging()
    try:
        _serve(config, path, roots)
    except ProfilerError as error:
        if not is_journal():
            raise
        log.error("%s", error)  # The journal would rank a plain line as information.
        raise SystemExit(1) from None


def _serve(config: str | None, path: str | None, roots: Roots | None) -> None:
    supervisor = Supervisor()
    settings = loader.load(loader.find(config))
    with contextlib.ExitStack() as stack:
        listener = supervisor.passed_socket() or stack.enter_context(Listener(path or settings.socket))
        server = Server(listener, settings, roots=roots)
        server.parts.on_tick.append(supervisor.feed_watchdog)
        serving = f"listening on {listener.getsockname()!s}"
        reader = Background(server.loop, "config")

        def reload() -> None:
            supervisor.notify("RELOADING=1")
            reader.run(lambda: loader.load(loader.find(config)), apply)

        def apply(loaded: Callable[[], Settings]) -> None:
            _reload(server, loaded)
            supervisor.notify("READY=1", f"STATUS={server.parts.config_error and 'the last reload failed; '}{serving}")

        def stop() -> None:
            supervisor.notify("STOPPING=1")
            server.shut_down()

        signal.set_wakeup_fd(server.loop.wake_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGHUP, lambda *_: server.loop.post(reload))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.loop.post(stop))
        log.info("profiler-daemon %s is %s", __version__, serving)
        server.check_pod()
        server.loop.soon(lambda: supervisor.notify("READY=1", f"STATUS={serving}"))
        server.run()


def _reload(server: Server, loaded: Callable[[], Settings]) -> None:
    try:
        settings = loaded()
    except ProfilerError as error:
        server.parts.config_error = str(error)
        log.error("the config was not reloaded, and the old settings stay in force:\n%s", error)
        return
    if settings.socket != server.parts.settings.socket:
        log.warning("a new socket takes effect only when the daemon is restarted")
    server.parts.config_error = ""
    server.configure(settings)
    log.info("reloaded the config")
