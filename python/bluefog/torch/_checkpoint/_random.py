"""The global random generators of Python, numpy and torch."""

import random
from typing import Any

import numpy as np
import torch


def random_state(gpu: torch.device | None) -> dict[str, Any]:
    """The generators' state. If CUDA is initialized, also that of `gpu` or of the current GPU."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(gpu or "cuda") if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any], gpu: torch.device | None) -> None:
    """Takes what `random_state` or `new_seeds` gave. It never initializes CUDA."""
    if seeds := state.get("seeds"):
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        torch.manual_seed(seeds[2])
        return
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"], gpu or "cuda")


def new_seeds(entropy: int, rank: int) -> dict[str, Any]:
    """A seed for each generator. They differ, since all three generators are Mersenne Twisters."""
    starts = np.random.SeedSequence(entropy).generate_state(3).tolist()
    # Adding the rank, unlike hashing it, never gives two ranks the same 32 bits.
    return {"seeds": [(start + rank) % 2**32 for start in starts]}
