"""One thread that copies the files of every collector whose readings can wait, so that they share a wake-up."""

import threading
import time
from collections.abc import Sequence

from profiler_daemon import clock
from profiler_daemon.collectors.kernel_files import KernelFiles
from profiler_daemon.units import MILLISECOND, SECOND

COPY_INTERVAL = 100 * MILLISECOND


class FileCopier:
    """Its thread lives only while it has files to copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: Sequence[KernelFiles] = ()
        self._is_running = False

    def add(self, files: KernelFiles) -> bool:
        """False if no thread is to be had."""
        with self._lock:
            if not self._is_running:
                try:
                    threading.Thread(target=self._run, name="file copier", daemon=True).start()
                except RuntimeError:
                    return False
            self._files, self._is_running = list({*self._files, files}), True
            return True

    def remove(self, files: KernelFiles) -> None:
        with self._lock:
            self._files = [each for each in self._files if each is not files]

    def _run(self) -> None:
        began = clock.now()
        while True:
            time.sleep((COPY_INTERVAL - (clock.now() - began) % COPY_INTERVAL) / SECOND)
            with self._lock:
                if not (all_files := self._files):
                    self._is_running = False
                    return
            for files in all_files:
                files.copy(COPY_INTERVAL // 2)
