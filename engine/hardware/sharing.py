"""Has a training process give way to the user's other programs."""

import os
import sys

import psutil
import torch
from trickletune.engine.hardware.cores import threads_that_leave_room

_NICENESS = 10


def share_computer(keep_usable: bool) -> None:
    """Lower this process's priority, and leave some cores alone, if the user asked for that.

    Call this before any computation, since on Linux a thread keeps the priority that it was started with.
    """
    if not keep_usable:
        return
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(max(0, _NICENESS - os.nice(0)))
    torch.set_num_threads(threads_that_leave_room(torch.get_num_threads()))
