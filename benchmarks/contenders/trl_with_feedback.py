"""TRL's DPOTrainer or GRPOTrainer with PEFT, on rows of text that it puts in the model's chat template."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trickletune.engine.objectives.rewards import length_reward
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.contenders.job import ALPHA, LINEARS, RANK, Job, Outcome, peak_gib, serve
from benchmarks.contenders.peers import Stopwatch


def _trainer(job: Job) -> Any:
    options, replies = job.options, job.options.get("group_size", 1)
    rows = [
        {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
        for row in map(job.examples.__getitem__, job.order)
    ]
    config = {
        "output_dir": "out",
        "per_device_train_batch_size": options["micro_batch"],
        "gradient_accumulation_steps": job.batch * replies // options["micro_batch"],
        "gradient_checkpointing": False,
        "num_train_epochs": 1,
        "learning_rate": job.lr,
        "use_cpu": job.device == "cpu",
        "bf16": job.uses_autocast,
        "pad_to_multiple_of": None,  # its default pads to 128, which costs a CPU time
        "model_init_kwargs": {"dtype": getattr(torch, job.weights_dtype)},
        "save_strategy": "no",
        "report_to": "none",
    }
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LINEARS, task_type="CAUSAL_LM")
    common = {"train_dataset": Dataset.from_list(rows), "peft_config": lora}
    if options["objective"] == "dpo":
        return DPOTrainer(job.model, args=DPOConfig(**config), **common)

    def length(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [length_reward(reply[0]["content"], "", options["reward_words"]) for reply in completions]

    arguments = GRPOConfig(**config, num_generations=replies, max_completion_length=options["reply_tokens"])
    return GRPOTrainer(job.model, reward_funcs=length, args=arguments, **common)


def train(job: Job) -> Outcome:
    trainer = _trainer(job)
    trainer.add_callback(stopwatch := Stopwatch())
    trainer.train()
    return Outcome(seconds=stopwatch.ended - stopwatch.began, peak_gib=peak_gib(job.device))


if __name__ == "__main__":
    serve(train)
