"""The hand-over of a device between its borrowers and those who take it for themselves."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.loans import Priority, dismiss_idle_borrower, lent_gpu_bytes
from trickletune.engine.hardware.ownership import any_device_in_use, borrowed_device, exclusive_device
from trickletune.engine.hardware.target import find_target
from trickletune.engine.units import GIB, MIB

from tests.support.waiting import PATIENCE_S, wait_until

BORROWER = """
import sys
from trickletune.engine.hardware.ownership import borrowed_device
with borrowed_device("cuda:0") as loan:
    weights = b"x" * 200 * 2**20
    loan.note_memory(123)
    print(flush=True)
    sys.stdin.read()
"""


def take(device_context):
    with device_context:
        return True


@contextmanager
def process_running(code):
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("holder", "asker", "gives_way_at_work"),
    [
        (Priority.BACKGROUND, Priority.EXCLUSIVE, True),
        (Priority.INTERACTIVE, Priority.EXCLUSIVE, True),
        (Priority.BACKGROUND, Priority.INTERACTIVE, True),
        (Priority.INTERACTIVE, Priority.INTERACTIVE, False),
        (Priority.INTERACTIVE, Priority.BACKGROUND, False),
        (Priority.BACKGROUND, Priority.BACKGROUND, False),
    ],
)
def test_a_borrower_gives_way_to_more_important_work_and_when_idle_to_any(holder, asker, gives_way_at_work):
    wish = exclusive_device("cpu") if asker == Priority.EXCLUSIVE else borrowed_device("cpu", asker)
    with ThreadPoolExecutor() as threads:
        with borrowed_device("cpu", holder) as loan:
            assert not loan.is_wanted(idle=True)
            assert not any_device_in_use()
            taken = threads.submit(take, wish)
            wait_until(lambda: loan.is_wanted(idle=True), "the request")
            assert loan.is_wanted() == gives_way_at_work
            assert not taken.done()
        assert taken.result(PATIENCE_S)


def test_an_export_asks_only_an_idle_borrower_and_goes_on_beside_one_at_work(monkeypatch):
    with ThreadPoolExecutor() as threads, borrowed_device("cpu") as loan:
        monkeypatch.setattr("trickletune.engine.hardware.loans._DISMISS_S", 0)
        threads.submit(dismiss_idle_borrower).result(PATIENCE_S)
        monkeypatch.setattr("trickletune.engine.hardware.loans._DISMISS_S", PATIENCE_S)
        threads.submit(dismiss_idle_borrower)
        wait_until(lambda: loan.is_wanted(idle=True), "the request")
        assert not loan.is_wanted()


def test_a_device_that_a_run_holds_is_not_lent(monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.ownership._WAIT_S", 0)
    with exclusive_device("cpu"):
        with pytest.raises(UserError, match="is using cpu"):
            take(borrowed_device("cpu", Priority.INTERACTIVE))
        assert take(borrowed_device("cuda:0"))


def test_a_borrower_that_does_not_give_way_is_named(monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.loans._RECALL_S", 0)
    with process_running(BORROWER) as borrower:
        borrower.stdout.readline()
        with pytest.raises(UserError, match="does not give its memory back"):
            take(exclusive_device("cpu"))


def test_a_plan_counts_lent_memory_as_free_until_the_borrower_is_killed(monkeypatch):
    monkeypatch.setattr("trickletune.engine.hardware.target.ram", lambda: (8 * GIB, GIB))
    with process_running(BORROWER) as borrower:
        borrower.stdout.readline()
        assert 200 * MIB < find_target("cpu").free_bytes - GIB < 400 * MIB
        assert (lent_gpu_bytes("cuda:0"), lent_gpu_bytes("cuda:1")) == (123, 0)
    assert take(exclusive_device("cpu"))
    assert (find_target("cpu").free_bytes, lent_gpu_bytes("cuda:0")) == (GIB, 0)


def test_a_killed_asker_leaves_no_request():
    asker = "from trickletune.engine.hardware.loans import recall_loan; recall_loan()"
    with borrowed_device("cpu") as loan:
        with process_running(asker):
            wait_until(loan.is_wanted, "the request")
        wait_until(lambda: not loan.is_wanted(idle=True), "the request to go")
