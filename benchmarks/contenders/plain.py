"""The loop that one writes by hand: transformers + PEFT, an example at a time, with no trainer and no checkpointing."""

import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.contenders.held_out import held_out_loss
from benchmarks.contenders.job import ALPHA, LINEARS, RANK, UNLEARNED, WEIGHT_DECAY, Job, Outcome, peak_gib, serve


def train(job: Job) -> Outcome:
    device = torch.device(job.device)
    base = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.weights_dtype))
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LINEARS)).to(device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, job.lr, weight_decay=WEIGHT_DECAY, fused=True)
    started = time.perf_counter()
    for first in range(0, len(job.order), job.batch):
        examples = [job.examples[index] for index in job.order[first : first + job.batch]]
        supervised = sum(label != UNLEARNED for example in examples for label in example["labels"][1:])
        for example in examples:
            inputs = {name: torch.tensor([values], device=device) for name, values in example.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=job.uses_autocast):
                loss = model(**inputs, use_cache=False, num_items_in_batch=supervised).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    seconds, peak = time.perf_counter() - started, peak_gib(job.device)
    return Outcome(seconds=seconds, peak_gib=peak, held_out_loss=held_out_loss(model, job) if job.held_out else None)


if __name__ == "__main__":
    serve(train)
