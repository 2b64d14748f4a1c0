"""A Hugging Face model inside a LightningModule. Use ``from_pretrained`` in the place of the tiny config."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_wandb_xla import XlaSafeWandbLogger


class LanguageModel(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.model = GPT2LMHeadModel(config)

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    logger = XlaSafeWandbLogger(project="recipes", config=config.to_dict(), watch_model="gradients", watch_log_freq=2)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=logger)
    trainer.fit(LanguageModel(config), DataLoader(torch.randint(32, (16, 8)), batch_size=4))


if __name__ == "__main__":
    main()
