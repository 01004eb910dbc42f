"""Small models under Transformers' Trainer, ours or the stock one."""

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import bluefog.torch as bf
import bluefog.transformers
from integrations.common import flat, traffic

transformers.logging.disable_progress_bar()


def gpt2(dropout=0.0, seed=None):
    """Its output weights are tied to the embedding. By default it differs from rank to rank."""
    torch.manual_seed(bf.rank() if seed is None else seed)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


class Texts(torch.utils.data.Dataset):
    """Each has another number of labelled tokens."""

    def __init__(self, length=40):
        self.tokens = torch.randint(64, (length, 8), generator=torch.Generator().manual_seed(1))
        self.seen = []

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        self.seen.append(index)
        labels = self.tokens[index].clone()
        labels[: index % 5] = -100
        return {"input_ids": self.tokens[index], "labels": labels}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        texts = Texts()
        return (texts[index] for index in range(len(texts)))


class Probe(TrainerCallback):
    """By step: the rank's own weights, those that were evaluated, and the traffic so far."""

    def __init__(self):
        self.own, self.evaluated, self.traffic = {}, {}, {}

    def on_step_end(self, args, state, control, model, **_):
        self.own[state.global_step], self.traffic[state.global_step] = flat(model), traffic()

    def on_evaluate(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = flat(model)

    def cost_of(self, step):
        return (self.traffic[step] - self.traffic[step - 1]).tolist()


def arguments(folder, **changes):
    settings = {
        "per_device_train_batch_size": 4,
        "max_steps": 6,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return TrainingArguments(str(folder), **settings | changes)


def trainer(folder, model=None, gossip=None, keywords=None, **changes):
    """The stock one, unless `gossip` has the options for ours. It has a `probe`."""
    kind = transformers.Trainer if gossip is None else bluefog.transformers.Trainer
    given = {"train_dataset": Texts(), "eval_dataset": Texts(10)} | (keywords or {})
    if "model_init" not in given:
        given["model"] = gpt2() if model is None else model
    made = kind(args=arguments(folder, **changes), **given, **gossip or {})
    made.probe = Probe()
    made.add_callback(made.probe)
    return made


def trained(*args, resume=None, **kwargs):
    made = trainer(*args, **kwargs)
    made.train(resume)
    return made
