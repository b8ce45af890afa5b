"""TRL's SFTTrainer with PEFT; or, with the option `soup`, soup-cli's streaming trainer. Both get our token ids.

The option `format` is one of `job.FORMATS`.
"""

import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.contenders.held_out import held_out_loss
from benchmarks.contenders.job import (
    ALPHA,
    LINEARS,
    RANK,
    WARMUP,
    WEIGHT_DECAY,
    Job,
    Outcome,
    peak_gib,
    serve,
)


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    began = ended = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = self.began or time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ended = time.perf_counter()


def trl_trainer(job: Job, data: Any, micro_batch: int) -> Any:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir="out",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.batch // micro_batch,
        gradient_checkpointing=job.options["checkpointing"],
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=job.lr,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        weight_decay=WEIGHT_DECAY,
        max_length=None,
        use_cpu=job.device == "cpu",
        bf16=job.uses_autocast,
        model_init_kwargs={"dtype": getattr(torch, job.weights_dtype)},
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LINEARS, task_type="CAUSAL_LM")
    return SFTTrainer(job.model, config, train_dataset=data, peft_config=lora)


def soup_trainer(job: Job, data: Any, micro_batch: int) -> Any:
    from soup_cli.config.schema import SoupConfig
    from soup_cli.trainer.sft import SFTTrainerWrapper
    from soup_cli.utils import layer_stream

    # Soup has no setting for this, and on a CPU would always choose fp32.
    layer_stream.resolve_stream_dtype = lambda device: job.weights_dtype
    data.save_to_disk("tokens")
    config = SoupConfig(
        base=job.model,
        task="sft",
        output="out",
        data={"train": "tokens", "format": "pre_tokenized", "tokenized_path": "tokens", "val_split": 0},
        training={
            "epochs": 1,
            "lr": job.lr,
            "batch_size": micro_batch,
            "gradient_accumulation_steps": job.batch // micro_batch,
            "quantization": "none",
            "stream_layers": True,
            "lora": {"r": RANK, "alpha": ALPHA, "dropout": 0.0, "target_modules": LINEARS},
        },
    )
    wrapper = SFTTrainerWrapper(config, device=job.device.partition(":")[0])
    wrapper.setup({"train": data.to_list()})
    return wrapper.trainer


def train(job: Job) -> Outcome:
    data = Dataset.from_list([job.examples[index] for index in job.order])
    trainer = (soup_trainer if job.options.get("soup") else trl_trainer)(job, data, job.options["micro_batch"])
    trainer.add_callback(stopwatch := Stopwatch())
    trainer.train()
    peak, loss = peak_gib(job.device), held_out_loss(trainer.model, job) if job.held_out else None
    return Outcome(seconds=stopwatch.ended - stopwatch.began, peak_gib=peak, held_out_loss=loss)


if __name__ == "__main__":
    serve(train)
