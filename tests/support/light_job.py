"""An attached job that starts at once, since it has no torch. It steps until it is killed."""

import time

import profiler_daemon

profiler_daemon.attach()
while True:
    time.sleep(0.05)
    profiler_daemon.step()
