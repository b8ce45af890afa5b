import pytest

from engine.runs.measuring import measure
from engine.settings import Settings
from engine.streaming.passes import Runner
from engine.training.optimizer import Optimizer
from ui.estimate.measuring import measured_html

STAGES = ("load", "forward", "backward", "optimizer")


@pytest.mark.parametrize(
    ("stage", "owner", "method"),
    [("load", Optimizer, "__init__"), ("forward", Runner, "_loss"), ("backward", Runner, "_block_with_graph")],
)
def test_running_out_of_memory_is_reported_by_stage(chat_model, questions, monkeypatch, stage, owner, method):
    original = getattr(owner, method)

    def fail(self, *arguments, **options):
        if stage != "backward" or arguments[-1] is True:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return original(self, *arguments, **options)

    monkeypatch.setattr("engine.training.setup.self_check", lambda *arguments: 0)
    monkeypatch.setattr("engine.runs.measuring.prepare_for_torch", lambda: None)
    monkeypatch.setattr("engine.hardware.heap.reuse_freed", lambda reuse: None)
    monkeypatch.setattr("engine.planning.layout.Layout.kept_in_pass", lambda *arguments: 0)
    monkeypatch.setattr(owner, method, fail)
    report = measure(Settings(model=str(chat_model), data=str(questions)).to_json())
    assert tuple(report["peaks"]) == STAGES[: STAGES.index(stage)]
    assert f"The memory ran out at the {stage} stage" in measured_html(report)
