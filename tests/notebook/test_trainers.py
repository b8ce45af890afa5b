"""TRL's trainers, unchanged, on our model and on stock PEFT."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer, TrainingArguments

from tests.support.models import stock_base, worst_error
from tests.support.notebook import adapted, load, stock_twin, trained
from trickletune import UserError

REPLIES = ["x", "q" * 199, "the sea", "it is the answer", "z" * 60, "no"]
QUESTIONS = [[{"role": "user", "content": f"What is number {10**n}?"}] for n in range(len(REPLIES))]


def said(text):
    return [{"role": "assistant", "content": text}]


CHATS = [{"prompt": question, "completion": said(reply)} for question, reply in zip(QUESTIONS, REPLIES, strict=True)]
PAIRS = [{"prompt": QUESTIONS[n], "chosen": said(REPLIES[n]), "rejected": said(REPLIES[n - 1])} for n in range(6)]
PROMPTS = [{"prompt": question} for question in QUESTIONS]


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


GRPO = {"num_generations": 2, "max_completion_length": 12}
CASES = {
    "sft": ("SFT", CHATS, {}),
    "sft packed": ("SFT", CHATS, {"packing": True, "max_length": 256, "completion_only_loss": False}),
    "dpo": ("DPO", PAIRS, {}),
    "dpo weighted": ("DPO", PAIRS, {"use_weighting": True, "precompute_ref_log_probs": True}),
    "grpo": ("GRPO", PROMPTS, GRPO),
    "grpo with a reference": ("GRPO", PROMPTS, GRPO | {"beta": 0.1, "temperature": 0.7, "num_iterations": 2}),
}


def trainer_for(model, tokenizer, out, kind, rows, options, **more):
    common = {
        "output_dir": str(out),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "optim": "sgd",  # whose steps, unlike AdamW's, keep the gradients' sizes
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = getattr(trl, f"{kind}Config")(**common | options)
    more |= {"reward_funcs": mean_id} if kind == "GRPO" else {}
    dataset = Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(
        model=model, processing_class=tokenizer, train_dataset=dataset, args=args, **more
    )


def logged(*arguments, **more):
    trainer = trainer_for(*arguments, **more)
    trainer.train()
    steps = trainer.state.log_history[:-1]
    steps[0].pop("rewards/accuracies", None)  # which counts the signs of margins that are zero but for rounding
    return [{name: value for name, value in step.items() if "time" not in name} for step in steps]


def assert_same_logs(ours, theirs):
    assert len(ours) == len(theirs) == 4
    for step, expected in zip(ours, theirs, strict=True):
        assert step == pytest.approx(expected, rel=1e-4, abs=2e-5)
        assert step["grad_norm"] > 0


@pytest.mark.parametrize("case", CASES)
def test_every_logged_figure_and_the_trained_adapter_equal_stock_pefts(chat_model, tmp_path, case):
    model, tokenizer = adapted(chat_model)
    stock, before = stock_twin(model, chat_model, tmp_path), {key: each.clone() for key, each in trained(model).items()}
    ours, theirs = (logged(each, tokenizer, tmp_path / "out", *CASES[case]) for each in (model, stock))
    assert_same_logs(ours, theirs)
    changes = ({key: value - before[key] for key, value in trained(each).items()} for each in (model, stock))
    assert worst_error(*changes, 42) <= 1e-3
    if "dpo" in case:  # the reference is the starting adapter, and neither the policy nor the base model
        assert ours[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)
        assert abs(ours[-1]["rewards/margins"]) > 1e-3


def test_an_adapter_that_the_trainer_adds_is_trained_against_the_base_model(chat_model, tmp_path):
    model, tokenizer = load(chat_model)
    ours, theirs = (
        logged(each, tokenizer, tmp_path, *CASES["dpo"], peft_config=LoraConfig(r=4, target_modules=["v_proj"]))
        for each in (model, stock_base(chat_model))
    )
    assert_same_logs(ours, theirs)
    assert abs(ours[-1]["rewards/margins"]) > 1e-4


def test_transformers_own_trainer_trains_and_evaluates(chat_model, tmp_path):
    (model, _), results = adapted(chat_model), []
    rows = [{"input_ids": list(range(n, n + 9)), "labels": list(range(n, n + 9))} for n in range(5, 9)]
    args = TrainingArguments(str(tmp_path), use_cpu=True, max_steps=2, optim="sgd", learning_rate=0.1, report_to="none")
    for each in (stock_twin(model, chat_model, tmp_path), model):
        trainer = Trainer(each, args, train_dataset=rows)
        results.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]))
    assert results[1] == pytest.approx(results[0], rel=1e-5)


def test_a_trainer_resumes_bit_for_bit_with_dropout(chat_model, tmp_path):
    options, results = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}, []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        model, tokenizer = adapted(chat_model, lora_dropout=0.2)
        trainer_for(model, tokenizer, tmp_path, "SFT", CHATS, options).train(checkpoint)
        results.append(trained(model))
    assert all(map(torch.equal, *(each.values() for each in results)))


def test_mixed_precision_in_the_trainer_leaves_the_engine_in_its_own_format(chat_model, tmp_path):
    plain, mixed = (logged(*adapted(chat_model), tmp_path, "SFT", CHATS, {"bf16": bf16}) for bf16 in (False, True))
    assert plain == mixed


@pytest.mark.parametrize(
    ("case", "options", "named"),
    [("sft", {"neftune_noise_alpha": 5}, "neftune_noise_alpha"), ("grpo", {"entropy_coef": 0.01}, "entropy_coef")],
)
def test_a_trainers_option_that_would_have_no_effect_is_refused(chat_model, tmp_path, case, options, named):
    kind, rows, usual = CASES[case]
    with pytest.raises(UserError, match=named):
        logged(*adapted(chat_model), tmp_path, kind, rows, usual | options)
