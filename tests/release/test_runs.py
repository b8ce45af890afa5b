"""The runs that version 0.1.0 stored still resume, chat and export, and their settings give the same losses."""

import json
import zipfile
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trickletune.engine.data.store import TokenStore
from trickletune.engine.planning.estimate import count_tokens
from trickletune.engine.runs.examples import adopt_examples
from trickletune.engine.runs.folder import Run

from tests.support.commands import events, trickletune
from tests.support.damage import contents
from tests.support.release import ON_AMD, ON_INTEL, STORED, has_the_arithmetic_of
from tests.support.slow_tier import CHAT, PLANNER, READERS, STORED_RUNS

METHODS = ("lora", "qlora64", "elevator", "full")
UNFINISHED = [*(f"{method}-paused" for method in METHODS), "elevator-killed"]
FINISHED = [f"{method}-finished" for method in METHODS]
REPLIES = ON_INTEL["replies"] | ON_AMD["replies"]

# These apply only on another kind of processor than computed a result. Rounding to bf16 magnifies a last bit there:
# between two processors, the release's own elevator run differs by 5e-4 in a loss and by 3% in a matrix.
LOSS_TOLERANCES = {"lora": 1e-4, "qlora64": 1e-4, "elevator": 2e-3, "full": 1e-4}
WEIGHT_TOLERANCES = {"lora": 2e-3, "qlora64": 2e-3, "elevator": 0.1, "full": 2e-3}


def losses(run):
    return {kind: [event["loss"] for event in events(run, kind)] for kind in ("step", "eval")}


def is_reproducible_here(method):
    """Say whether this computer does the same arithmetic as the one that made a method's stored runs."""
    return has_the_arithmetic_of(ON_AMD if method == "qlora64" else ON_INTEL)


def assert_same_losses(ours, released, method, exactly):
    tolerance = LOSS_TOLERANCES[method]
    for kind, count in (("step", 12), ("eval", 3)):
        assert len(released[kind]) == count
        assert ours[kind] == (released[kind] if exactly else pytest.approx(released[kind], rel=tolerance))


def result_of(run):
    [file] = [*run.glob("adapter/*.safetensors"), *run.glob("model/*.safetensors")]
    return load_file(file)


def assert_same_as_the_finished_run(run, method):
    """Compare a run's losses and trained weights with those that the release stored."""
    finished, exactly = STORED / "runs" / f"{method}-finished", is_reproducible_here(method)
    assert_same_losses(losses(run), losses(finished), method, exactly)
    ours, released = result_of(run), result_of(finished)
    assert ours.keys() == released.keys()
    assert len(released) >= 20
    for name, tensor in released.items():
        if exactly:
            assert torch.equal(ours[name], tensor), name
        else:
            difference = (ours[name].float() - tensor.float()).norm()
            assert difference <= WEIGHT_TOLERANCES[method] * tensor.float().norm(), name


def base_model(name):
    return "tiny-instruct-64" if name.startswith("qlora64") else "tiny-instruct"


def train_again(release, name, out, **changes):
    """Train from the start with a stored run's settings, on examples that are tokenised anew but split as its were."""
    stored = Run(release / "runs" / name)
    given = replace(stored.settings_as_given, model=str(release / base_model(name)), out=str(out), **changes)
    _, held_out = TokenStore(stored.data_folder).split(stored.settings.holdout, given.seed)
    adopt_examples(Run.create(given), count_tokens(given)[1].folder, held_out.tolist())
    trickletune("resume", out)


@pytest.mark.parametrize("method", METHODS)
def test_the_same_settings_give_the_same_losses_and_weights(release, tmp_path, method):
    train_again(release, f"{method}-finished", tmp_path / "run")
    released = STORED / "runs" / f"{method}-finished"
    assert_same_as_the_finished_run(tmp_path / "run", method)
    assert_same_losses(losses(tmp_path / "run"), ON_AMD["losses"][method], method, has_the_arithmetic_of(ON_AMD))

    # The run folder and its events are public too, so a new run must hold all that the released one does.
    for path in released.rglob("*"):
        if path.name not in ("activity", "worker.lock"):
            assert (tmp_path / "run" / path.relative_to(released)).exists()
    for kind in ("step", "eval", "ride", "finished"):
        for ours, theirs in zip(events(tmp_path / "run", kind), events(released, kind), strict=True):
            assert ours.keys() >= theirs.keys()
    for name in ("run.json", "model.json"):
        ours, theirs = (json.loads((run / name).read_text(encoding="utf-8")) for run in (tmp_path / "run", released))
        assert ours.keys() >= theirs.keys()


def test_lora_without_dropout_gives_the_same_losses(release, tmp_path):
    train_again(release, "lora-finished", tmp_path / "run", dropout=0)
    ours = losses(tmp_path / "run")
    assert_same_losses(ours, ON_INTEL["lora_without_dropout"], "lora", has_the_arithmetic_of(ON_INTEL))
    assert_same_losses(ours, ON_AMD["losses"]["lora_without_dropout"], "lora", has_the_arithmetic_of(ON_AMD))


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_resumes_to_the_unbroken_result(release, name):
    run = release / "runs" / name
    (release / "questions.jsonl").unlink()  # a run has its own copy of the examples
    trickletune("resume", run, "--device", "cpu", "--memory-gib", 2, "--processes", 1)
    assert events(run, "step")[:4] == events(STORED / "runs" / name, "step")[:4], "it started again"
    assert_same_as_the_finished_run(run, method=name.partition("-")[0])


def test_a_run_keeps_its_examples_when_its_file_would_now_be_read_differently(release):
    path, run = release / "questions.jsonl", release / "runs" / "lora-paused"
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    path.write_text("".join(json.dumps(row | {"passage": "The tide.", "thinking": "Hm."}) + "\n" for row in rows))
    trickletune("resume", run, "--device", "cpu", "--memory-gib", 2, "--processes", 1)
    assert_same_as_the_finished_run(run, method="lora")


def test_the_narrow_qlora_run_resumes_and_exports(release, tmp_path):
    """The release's numbers for it cannot be compared, for the reason that tests/stored/README.md gives."""
    run = release / "runs" / "qlora-paused"
    trickletune("resume", run)
    steps = losses(run)["step"]
    assert steps[:5] == losses(STORED / "runs" / "qlora-paused")["step"]
    assert (len(steps), steps[-1] < steps[4]) == (12, True)
    trickletune("export", release / "runs" / "qlora-finished", "--format", "adapter", "--out", tmp_path / "out")
    file = "adapter_model.safetensors"
    assert (tmp_path / "out" / file).read_bytes() == (STORED / "runs/qlora-finished/adapter" / file).read_bytes()


@pytest.mark.parametrize("name", [*FINISHED, "qlora-finished"])
def test_resuming_a_finished_run_changes_nothing(release, name):
    before = contents(release / "runs" / name)
    assert "already finished" in trickletune("resume", release / "runs" / name).stderr
    assert contents(release / "runs" / name) == before


@pytest.mark.parametrize("name", [*UNFINISHED, *FINISHED])
def test_a_run_gives_the_same_replies(release, name):
    asking = ("chat", release / "runs" / name, "--prompt", "What is number 99?", "--max-new-tokens", 6)
    replies = REPLIES[name]
    assert trickletune(*asking, "--device", "cpu", "--memory-gib", 2).stdout == replies["tuned"] + "\n"
    if name in FINISHED:
        assert trickletune(*asking, "--base").stdout == replies["base"] + "\n"


@pytest.mark.slow(inputs=STORED_RUNS)
@pytest.mark.parametrize("name", ["lora-finished", "elevator-finished"])
def test_a_run_is_scored_on_its_own_held_out_examples(release, name):
    card = json.loads(trickletune("score", release / "runs" / name, "--json").stdout)
    rows = [json.loads(line) for line in (STORED / "questions.jsonl").read_text().splitlines()]
    assert card["test"] == "held out"
    assert 0 < card["examples"] < len(rows)
    assert all({"question": row["question"], "answer": row["expected"]} in rows for row in card["rows"])


def assert_holds_the_tuning(exported_blocks, name, tolerance):
    """Compare each block's `down_proj` with the release's export, relative to the change that training made."""
    base = load_file(STORED / base_model(name) / "model.safetensors")
    merged = load_file(STORED / "merged.safetensors") | load_file(STORED / "merged-qlora64.safetensors")
    assert len(exported_blocks) == 2
    for block, exported in enumerate(exported_blocks):
        key = f"model.layers.{block}.mlp.down_proj.weight"
        released = merged[f"{name}/{key}"].float()
        assert (exported - released).norm() < tolerance * (released - base[key].float()).norm()


@pytest.mark.slow(inputs=STORED_RUNS, ignores=PLANNER + READERS + CHAT)
@pytest.mark.parametrize("name", ["lora-paused", "qlora64-finished", "elevator-paused", "full-finished"])
def test_a_run_exports_as_a_merged_model(release, tmp_path, name):
    trickletune("export", release / "runs" / name, "--format", "merged", "--out", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_holds_the_tuning([block.mlp.down_proj.weight for block in model.model.layers], name, tolerance=0.01)


@pytest.mark.parametrize(
    ("name", "quant", "tolerance"),
    [
        ("qlora64-paused", None, 0.05),
        ("elevator-finished", "f16", 0.05),
        ("full-paused", "q8_0", 0.05),
        ("lora-finished", "q4_0", 0.4),
    ],
)
@pytest.mark.slow(inputs=STORED_RUNS, ignores=PLANNER + READERS + CHAT)
def test_a_run_exports_as_gguf(release, tmp_path, name, quant, tolerance):
    precision = ("--quant", quant) if quant else ()
    trickletune("export", release / "runs" / name, "--format", "gguf", "--out", tmp_path / "out", *precision)
    [file] = (tmp_path / "out").glob("*.gguf")
    tensors = [tensor for tensor in gguf.GGUFReader(file).tensors if "ffn_down" in tensor.name]
    assert {tensor.tensor_type.name.lower() for tensor in tensors} == {quant or "f16"}
    blocks = [torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors]
    assert_holds_the_tuning(blocks, name, tolerance)


def test_a_checkpoint_exports_as_a_zipped_adapter(release, tmp_path):
    run = release / "runs" / "lora-finished"
    trickletune("export", run, "--format", "adapter", "--step", 6, "--out", tmp_path / "adapter.zip")
    exported = zipfile.ZipFile(tmp_path / "adapter.zip").read("adapter_model.safetensors")
    assert exported == (run / "checkpoints" / "step-00000006" / "adapter_model.safetensors").read_bytes()
