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
