"""Fine-tunes a pretrained language model on a text file, with NoLoCo around AdamW.

    pip install transformers tqdm
    bfrun -np 2 python examples/fine_tune_gpt2.py book.txt --save tuned

Each rank reads its own stretch of the text, and the last tenth is held out. Ranks exchange only
once in `--inner-steps` steps, each with one random partner, so a slow network will do.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import bluefog.torch as bf

#: The most passages on which the held-out loss is measured.
TEST_PASSAGES = 64


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="text in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=positive, default=60, help="batches for each rank")
    parser.add_argument("--inner-steps", type=positive, default=10, help="between exchanges")
    parser.add_argument("--batch-size", type=positive, default=2, help="passages in a batch")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a passage")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--save", type=Path, help="a folder for the averaged model")
    options = parser.parse_args()
    try:
        options.text = options.file.read_text(encoding="utf-8-sig")
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    except UnicodeDecodeError as error:
        parser.error(f"{options.file} is not in UTF-8: {error}")
    return options


def split(tokens: list[int], length: int) -> tuple[Tensor, Tensor]:
    """This rank's passages, and the held-out ones."""
    count = len(tokens) // length
    if count <= bf.size():
        raise SystemExit(
            f"the text has {len(tokens)} tokens, but {bf.size()} ranks need "
            f"{(bf.size() + 1) * length}; give more, or a shorter --length"
        )
    passages = torch.tensor(tokens[: count * length]).view(count, length)
    held_out = max(count // 10, 1)
    own = passages[:-held_out].tensor_split(bf.size())[bf.rank()]
    return own, passages[-held_out:][:TEST_PASSAGES]


def loss_of(model: Any, passages: Tensor) -> Tensor:
    tokens = passages.to(model.device)
    logits = model(tokens).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: Any, passages: Tensor) -> float:
    """That of the averaged model. The ranks share the work."""
    with bf.averaged(model.eval()):
        total = sum(float(loss_of(model, one[None])) for one in passages[bf.rank() :: bf.size()])
    model.train()
    return sum(bf.allgather_object(total)) / len(passages)


def main() -> None:
    options = parse()
    bf.init()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(bf.rank())
    gpus = torch.cuda.device_count()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    own, test = split(tokenizer(options.text).input_ids, options.length)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not 2 <= options.length <= (most := model.config.max_position_embeddings):
        raise SystemExit(f"--length must be from 2 to {most} for this model")
    model.to(f"cuda:{bf.local_rank() % gpus}" if gpus else "cpu")
    optimizer = bf.GossipOptimizer(
        torch.optim.AdamW(model.parameters(), options.lr),
        model,
        algorithm=bf.algorithms.NoLoCo(options.inner_steps),
    )

    before, sent = held_out_loss(model, test), bf.bytes_sent()
    progress = trange(options.steps, desc="training", unit="step", disable=bf.rank() != 0)
    for _ in progress:
        loss = loss_of(model, own[torch.randint(len(own), (options.batch_size,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix_str(f"loss {loss:.3f}")
    sent = bf.bytes_sent() - sent
    after = held_out_loss(model, test)
    if bf.rank() == 0:
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
        print(f"Rank 0 sent {sent / 1e6:,.0f} MB in {options.steps} steps")
    if options.save:
        with bf.averaged(model):
            if bf.rank() == 0:
                model.save_pretrained(options.save)
                tokenizer.save_pretrained(options.save)
                print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
