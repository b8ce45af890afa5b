import json
import subprocess
import sys

PROGRAM = """
import gc
from trickletune.engine.hardware.imports import importing_torch

gc.collect()
thresholds, full_collections = gc.get_threshold(), gc.get_stats()[2]["collections"]
with importing_torch():
    import torch
assert gc.get_stats()[2]["collections"] == full_collections
assert gc.get_freeze_count() > 10 * len(gc.get_objects())
assert gc.get_threshold() == thresholds

later = [[]]
with importing_torch():
    pass
assert any(each is later for each in gc.get_objects())  # nothing but the first import is exempt from collection
"""


def test_the_collector_leaves_the_libraries_alone_and_then_works_as_before():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_commands_start_without_the_ollama_client():
    program = "import sys, trickletune.engine.cli; sys.exit('ollama' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program], check=False).returncode == 0


HEAVY = ["sympy", "torch._dynamo.utils", "torch._inductor", "torch.distributed.tensor._api", "datasets", "pandas"]

COMMAND_AND_ITS_IMPORTS = """
import json, sys
from trickletune.engine import cli, console, events

def print_imports():
    print(json.dumps(list(sys.modules)))

def listen(self, event):
    if isinstance(event, events.Step):
        print_imports()

console.RunPrinter.__call__ = listen
assert cli.main(None, sys.argv[1:]) == 0
print_imports()
"""


def python(program, *arguments):
    """Run a program in a new Python, and return the lines that it printed."""
    command = [sys.executable, "-P", "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.removesuffix("\n").split("\n")


def test_a_warm_run_and_its_chat_do_without_the_heavy_imports_and_learn_the_same(chat_model, questions, tmp_path):
    training = ["train", "--model", chat_model, "--data", questions, "--steps=1", "--device=cpu", "--dtype=fp32"]
    *_, checked = python(COMMAND_AND_ITS_IMPORTS, *training, "--out", tmp_path / "first")
    assert not set(json.loads(checked)) & {*HEAVY}  # the self-check needs none of them either
    printed = python(COMMAND_AND_ITS_IMPORTS, *training, "--out", tmp_path / "second")
    after_first_update, at_the_end = (set(json.loads(line)) for line in printed if line.startswith("["))
    assert "transformers.models.llama.modeling_llama" in after_first_update
    assert not after_first_update & {*HEAVY, "peft"}
    assert not at_the_end & {*HEAVY}
    first, second = (tmp_path / name / "adapter" / "adapter_model.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()

    *_, printed = python(COMMAND_AND_ITS_IMPORTS, "chat", tmp_path / "second", "--prompt=Hello", "--max-new-tokens=2")
    assert not set(json.loads(printed)) & {*HEAVY}


REAL_DYNAMO = """
import sys
from trickletune.engine.hardware.imports import importing_torch

with importing_torch():
    import torch
stub = torch._dynamo
assert "sympy" not in sys.modules
try:
    torch.ones(2, requires_grad=True).exp().backward(torch.ones(3))
except RuntimeError as error:
    print(str(error)[:17])

from torch.fx.experimental.symbolic_shapes import ShapeEnv
assert ShapeEnv is torch.fx.experimental.symbolic_shapes.ShapeEnv and "torch._dynamo.utils" not in sys.modules
from torch._dynamo.utils import counters
assert torch._dynamo is not stub and counters is torch._dynamo.convert_frame.counters  # one copy of the module
assert stub.OptimizedModule is torch._dynamo.OptimizedModule
"""


REAL_DTENSOR = """
from trickletune.engine.hardware.imports import importing_torch

with importing_torch():
    import torch
from torch.distributed.fsdp import FullyShardedDataParallel
print(issubclass(torch.distributed.tensor.DTensor, torch.Tensor))
"""


def test_a_library_that_needs_dtensor_gets_the_real_one():
    assert python(REAL_DTENSOR) == ["True"]


def test_a_library_that_needs_dynamo_gets_the_real_one():
    assert python(REAL_DYNAMO) == ["Mismatch in shape"]
