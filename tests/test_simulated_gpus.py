"""Runs tests/gpu, and the commands, on simulated GPUs. docs/testing.md says what a simulation can and cannot show."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from coverage import CoverageData

from tests.support.commands import EXACT, ROOT, events, trickletune
from tests.support.gpu_lines import gpu_statements
from tests.support.simulated.profiles import environment
from tests.support.slow_tier import ENGINE, READERS

pytestmark = pytest.mark.slow(inputs=(*ENGINE, "tests/gpu"), ignores=READERS)

# Which tests each GPU runs. One NVIDIA GPU and the Mac take every family. The others differ from that one
# only in their number format or their attention.
_EVERY_FAMILY = "not real_sizes and not (adapters_gradients and not (plain-fp32 or llama)) and not self_check"
_BRIEF = "probes or simulation or large_as_qwens or (llama and (adapters_gradients or self_check or generation))"
SELECTIONS = {
    "rtx-3060-windows": _EVERY_FAMILY,
    "m1": _EVERY_FAMILY,
    "t4": _BRIEF,
    "rx-7900": _BRIEF,
    "gtx-1650": "much_slower",
}
ONLY_ON_REAL_HARDWARE = {
    # NCCL joins two or more GPUs.
    "engine/training/process_group.py: ProcessGroup.use_nccl",
}


@pytest.mark.xdist_group("simulated GPUs")
@pytest.mark.timeout(1800)
def test_the_gpu_tests_pass_and_reach_every_line_of_gpu_code(tmp_path):
    reached = CoverageData(no_disk=True)
    for profile, selection in SELECTIONS.items():
        data = CoverageData(tmp_path / profile)
        measured = ["coverage", "run", f"--data-file={data.data_filename()}", "--include=engine/*"]
        command = [
            sys.executable,
            "-m",
            *measured,
            "-m",
            "pytest",
            "tests/gpu",
            "-q",
            "-n0",
            "-m",
            "gpu",
            "-k",
            selection,
        ]
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | environment(profile), capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, f"On {profile}:\n{result.stdout[-6000:]}{result.stderr[-2000:]}"
        data.read()
        reached.update(data)
    statements = list(gpu_statements(ROOT / "engine"))
    missed = [each for each in statements if each.line not in (reached.lines(str(each.path)) or ())]
    print(f"{len(statements) - len(missed)} of {len(statements)} statements of GPU code ran. These did not:", missed)
    assert len(statements) > 100
    assert {f"{each.path.relative_to(ROOT).as_posix()}: {each.owner}" for each in missed} == ONLY_ON_REAL_HARDWARE


@pytest.mark.parametrize(("profile", "device"), [("rtx-3060-windows", "cuda:0"), ("m1", "mps")])
def test_a_run_moves_between_a_gpu_and_the_cpu(chat_model, questions, tmp_path, profile, device):
    """The workers find the GPU by themselves, and the CPU then chats with what it trained."""
    train = ("train", "--model", chat_model, "--data", questions, "--steps", 3, "--lr", 0.01, *EXACT, "--out")
    chat = ("chat", tmp_path / "gpu", "--prompt", "What is number 3?", "--max-new-tokens", 4)
    with mock.patch.dict(os.environ, environment(profile)):
        trickletune(*train, tmp_path / "gpu")
        reply = trickletune(*chat, "--device", device).stdout
        lines = "What is number 3?\n/new\n" * 2  # the second reply comes from the kept cache
        assert trickletune(*chat[:2], *chat[4:], "--device", device, input=lines).stdout == reply * 2
    trickletune(*train, tmp_path / "cpu")
    on_gpu, on_cpu = ([step["loss"] for step in events(tmp_path / run, "step")] for run in ("gpu", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
    assert (tmp_path / "home" / "locks" / f"{device.replace(':', '-')}.lock").exists()
    assert trickletune(*chat).stdout == reply


def test_a_gtx_1650_beside_another_program_gets_fp32_and_the_memory_that_is_left(chat_model):
    with mock.patch.dict(os.environ, environment("gtx-1650", windows=True, others_gib=3)):
        plan = json.loads(trickletune("estimate", "--model", chat_model, "--json").stdout)
    assert (plan["layout"]["dtype"], plan["budget_gib"]) == ("fp32", pytest.approx(0.88, abs=0.01))
