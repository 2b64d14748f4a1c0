"""Hugging Face's Trainer reports to ``wandb.run``, which is the logger's run. So both log to one."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_wandb_xla import XlaSafeWandbLogger


def main():
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (16, 8))]
    arguments = TrainingArguments(
        "out", report_to="wandb", use_cpu=True, per_device_train_batch_size=4, num_train_epochs=1, logging_steps=1
    )
    with XlaSafeWandbLogger(project="recipes", name="tiny-gpt") as logger:
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data).train()
        logger.log_metrics({"examples": len(data)})


if __name__ == "__main__":
    main()
