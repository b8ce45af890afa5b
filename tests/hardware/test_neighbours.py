"""Giving way to other programs. How much speed that keeps is measured by benchmarks/speed.py."""

import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from trickletune.engine.hardware import cores
from trickletune.engine.hardware.neighbours import Neighbours, Usage, Waiting, openmp_waiting, read_usage
from trickletune.engine.hardware.rates import TYPICAL
from trickletune.engine.hardware.target import Target
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.opening import open_model

from tests.support.models import evaluate, samples
from tests.support.waiting import wait_until

CPU = Target("cpu", "CPU", 2**36, 2**36, "fp32", 0, rates=replace(TYPICAL["cpu"], source="speed test"))


class Recorded(Waiting, list):
    def sleep(self):
        self.append("sleep")

    def spin(self):
        self.append("spin")


def switches(others, threads, cpus):
    """Return each second at which the waiting changed, given the cores that others used in each second."""
    waiting, changes, used = Recorded(), {}, 0.0
    neighbours = Neighbours(waiting, Usage(0.0, cpus, used))
    for second, cores_used in enumerate(others, 1):
        neighbours.observe(Usage(second, cpus, used := used + cores_used), threads)
        changes |= {second: waiting.pop()} if waiting else {}
    return changes


def test_threads_sleep_while_cores_are_short_and_spin_again_after_a_quiet_while():
    assert switches([0, 0.1, 1, 1, 0, 0.5, 0, 0, 0, 0], threads=2, cpus=2) == {3: "sleep", 9: "spin"}


@pytest.mark.parametrize(("threads", "cpus"), [(8, 16), (1, 1)])
def test_spare_cpus_or_a_single_thread_need_no_change(threads, cpus):
    assert not switches([3] * 5, threads, cpus)


def test_another_programs_time_is_counted():
    before = read_usage()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert read_usage().others_s - before.others_s > 0.3


@pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP")
def test_gnu_openmp_is_given_more_threads_than_cpus_and_loses_them_again():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before, waiting = threads(), openmp_waiting()
    waiting.sleep()
    wait_until(lambda: len(threads() - before) > os.cpu_count(), "the idle team")
    waiting.spin()
    wait_until(lambda: not threads() - before, "the end of the idle team")


@pytest.mark.parametrize(("window", "watches"), [("auto", True), ("static", False), ("1", False)])
def test_a_run_watches_unless_its_plan_is_fixed(tiny, monkeypatch, window, watches):
    looks = []
    monkeypatch.setattr(Neighbours, "watch", lambda self: looks.append(self))
    settings = Settings(model="m", seq_len=64, window=window)
    planner = Planner(settings, load_shape(str(tiny("llama"))), CPU)
    evaluate(open_model(planner, tiny("llama"), Unobserved(), frozen=True).model, samples())
    assert bool(looks) == watches


def test_keeping_the_computer_usable_lowers_the_priority_and_leaves_cores():
    program = (
        "import psutil, torch; from trickletune.engine.hardware.sharing import share_computer\n"
        "torch.set_num_threads(8)\n"
        "for keep in False, True: share_computer(keep); print(int(psutil.Process().nice()), torch.get_num_threads())"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    lowered = psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else max(10, psutil.Process().nice())
    assert list(map(int, printed.split())) == [psutil.Process().nice(), 8, lowered, 6]


def test_the_estimate_allows_for_the_cores_that_are_left(tiny, monkeypatch):
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 4)
    usual, usable = (
        Planner(Settings(model="m", keep_usable=wanted), load_shape(str(tiny("llama"))), CPU).plan().tokens_per_s
        for wanted in (False, True)
    )
    assert usable / usual == pytest.approx(3 / 4)
