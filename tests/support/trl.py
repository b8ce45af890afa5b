"""TRL's own trainers as the reference for the objectives. Each takes our tokens, and gives a loss and gradients."""

import json
import os

import torch
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file

from tests.support.models import stock_base
from tests.support.tokenizers import make_tokenizer

_PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}


def _reply(sample):
    return sample.ids[sample.prompt_length :].tolist()


def _prompt(sample):
    return sample.ids[: sample.prompt_length].tolist()


def _dpo(model, config, samples, rewards):
    from trl import DPOConfig, DPOTrainer

    trainer = DPOTrainer(model, args=DPOConfig(**config), **_with_rows([_PAIR]))
    rows = [{"prompt_ids": _prompt(s), "chosen_ids": _reply(s), "rejected_ids": _reply(s.partner)} for s in samples]
    return lambda: trainer.compute_loss(model, trainer.data_collator(rows))


def _kto(model, config, samples, rewards):
    from trl import KTOConfig, KTOTrainer

    trainer = KTOTrainer(model, args=KTOConfig(**config), **_with_rows([_PAIR]))
    rows = [
        {
            "prompt_ids": _prompt(s),
            "completion_ids": _reply(s),
            "KL_completion_ids": _reply(s.partner),
            "label": s.is_good,
        }
        for s in samples
    ]
    return lambda: trainer.compute_loss(model, trainer.data_collator(rows))


def _orpo(model, config, samples, rewards):
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer = ORPOTrainer(model, args=ORPOConfig(**config, remove_unused_columns=False), **_with_rows([_PAIR]))

    def columns(side, sample):
        labels = [-100] * sample.prompt_length + _reply(sample)
        ids = sample.ids.tolist()
        return {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids), f"{side}_labels": labels}

    rows = [columns("chosen", sample) | columns("rejected", sample.partner) for sample in samples]
    return lambda: trainer.compute_loss(model, trainer.data_collator(rows))


def _grpo(model, config, samples, rewards):
    """`samples` are the rollouts, group after group, and `rewards` has a list for each group."""
    from trl import GRPOConfig, GRPOTrainer

    class WithGivenReplies(GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            return list(map(json.loads, prompts)), None, {}

        def _generate_single_turn(self, *_, **__):
            return list(map(_reply, samples)), None, None

    def given_rewards(**_):
        return [reward for group in rewards for reward in group]

    rows = [{"prompt": json.dumps(_prompt(sample))} for sample in samples]
    arguments = GRPOConfig(**config, num_generations=len(rewards[0]), per_device_train_batch_size=len(samples))
    trainer = WithGivenReplies(model, reward_funcs=given_rewards, args=arguments, **_with_rows(rows))
    trainer.current_gradient_accumulation_steps = 1
    return lambda: trainer.compute_loss(model, trainer._generate_and_score_completions(rows))


def _with_rows(rows):
    tokenizer = make_tokenizer("smollm2")
    tokenizer.pad_token = tokenizer.eos_token
    return {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}


def trl_gradients(objective, beta, base, start, now, samples, scratch, rewards=None):
    """Return TRL's loss and gradients for the adapter in the folder `now`, in a run that began from that in `start`."""
    model = PeftModel.from_pretrained(stock_base(base), start, is_trainable=True, torch_device="cpu")
    config = {"output_dir": str(scratch / "trl"), "use_cpu": True, "bf16": False, "report_to": "none", "beta": beta}
    make = {"dpo": _dpo, "orpo": _orpo, "kto": _kto, "grpo": _grpo}[objective]
    compute_loss = make(model, config | {"gradient_checkpointing": False}, samples, rewards)
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if ".default." in name}
    with torch.no_grad():
        for name, values in load_file(now / "adapter_model.safetensors").items():
            trained[name].copy_(values)
    model.train()
    loss = compute_loss()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in trained.items()}
