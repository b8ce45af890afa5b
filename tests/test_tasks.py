import subprocess
import sys

# An interrupt that arrives just as the listening thread has begun to read.
INTERRUPTED = """
import threading, time
from engine.tasks import run_task

def start(thread, start=threading.Thread.start):
    start(thread)
    time.sleep(0.2)
    raise KeyboardInterrupt

threading.Thread.start = start
try:
    run_task("os:getpid")
except KeyboardInterrupt:
    print("ended")
"""


def test_an_interrupt_while_a_task_starts_ends_it():
    assert (
        subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, timeout=60).stdout.strip() == b"ended"
    )
