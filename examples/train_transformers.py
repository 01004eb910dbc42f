"""A small GPT-2 learns to count, under Transformers' Trainer with gossip in the place of DDP.

bfrun -np 4 python examples/train_transformers.py [FOLDER]
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from bluefog.transformers import Trainer

folder = sys.argv[1] if sys.argv[1:] else "out/transformers"
torch.manual_seed(0)
texts = (torch.randint(32, (576, 1)) + torch.arange(8)) % 32
examples = [{"input_ids": text, "labels": text} for text in texts]
config = GPT2Config(
    vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
arguments = TrainingArguments(folder, max_steps=60, learning_rate=0.01, disable_tqdm=True)

trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=examples[64:], eval_dataset=examples[:64]
)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()

if trainer.is_world_process_zero():
    saved = GPT2LMHeadModel.from_pretrained(folder)
    print(f"held-out loss {loss:.3f}")
    print(f"after 5, 6 comes {saved(torch.tensor([[5, 6]])).logits[0, -1].argmax()}")
