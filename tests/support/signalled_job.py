"""usage: signalled_job.py profile|attach FOLDER COUNT

Gets COUNT signals at random moments while it is profiled, and prints how many of its handler's exceptions arrived,
and how many of them were raised below profiler_daemon's code.
"""

import gc
import random
import signal
import sys
import timeit
import traceback
from pathlib import Path

gc.disable()  # Collections are a third of the time that torch takes to start and to end.

import torch

import profiler_daemon

WAY, FOLDER, COUNT = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
KINDS = (RuntimeError, TimeoutError, FileNotFoundError, ValueError, KeyError, KeyboardInterrupt, SystemExit)
chance = random.Random(11)
raised = None
in_ours = 0


def handler(_, frame):
    """It raises only where the loop below catches, and where torch alone would let it through."""
    global raised, in_ours
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    is_in_ours = any("/profiler_daemon/" in file for file in files)
    if not is_in_ours and files[0] != __file__:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.002))
        return
    in_ours += is_in_ours
    raised = chance.choice(KINDS)("from the handler")
    raise raised


torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = torch.utils.data.DataLoader(torch.ones(8, 8), 4)


def train(after_step=lambda: None):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        gc.collect(0)
        after_step()


def profile():
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1) if chance.random() < 0.3 else None
    with profiler_daemon.profile(schedule=schedule) as prof:
        train(prof.step)
    if not schedule:
        prof.export_chrome_trace(FOLDER / "trace.json")
        prof.counter_table()
    with profiler_daemon.record() as recording:
        pass
    recording.save(FOLDER / "recording")


work = profile if WAY == "profile" else train
if WAY == "attach":
    profiler_daemon.attach()
work()
gc.freeze()
gc.enable()
longest = min(timeit.repeat(work, "gc.enable()", number=1, repeat=3, globals={"gc": gc})) if WAY == "profile" else 0.05
print(flush=True)
if WAY == "attach":
    input()
signal.signal(signal.SIGALRM, handler)
arrived = 0
for _ in range(COUNT):
    raised = None
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, longest))
        while raised is None:
            work()
    except BaseException as error:
        if error is not raised:
            raise
        arrived += 1
assert signal.getsignal(signal.SIGALRM) is handler
while WAY == "attach" and not (FOLDER / "enough").exists():
    train()
    if arrived is not None:
        arrived = print(arrived, in_ours, flush=True)
if WAY == "profile":
    assert not torch.autograd._profiler_enabled()
    with profiler_daemon.profile() as prof:
        train()
    prof.export_chrome_trace(FOLDER / "trace.json")
    print(arrived, in_ours)
