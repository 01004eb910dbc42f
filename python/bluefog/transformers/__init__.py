"""Gossip in DDP's place under Transformers: `from bluefog.transformers import Trainer`."""

from bluefog._trainers import require as _require

_require("transformers", "transformers", "accelerate")

from bluefog.transformers._trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]
