"""Checks that a trainer and the gossip job have the same ranks, and that those act together."""

import bluefog.torch as bf

#: A place whose ranks take a mean with others that are in one of `_SAVING`.
WAITING = "wait_for_everyone"
_SAVING = "save_model", "save_pretrained", "get_state_dict"


def refuse_elastic_job(trainer: str) -> None:
    if bf.is_elastic():
        raise RuntimeError(
            f"{trainer} cannot outlive a lost rank, since it logs and evaluates over torch's fixed "
            "process group; replace --min-np by --max-restarts and resume from a checkpoint, or "
            "write the loop with bluefog.accelerate and bf.steps"
        )


def check_ranks(trainer: str, rank: int, size: int, advice: str) -> None:
    """A trainer that counts other ranks would not shard the data among ours."""
    if (rank, size) != (bf.rank(), bf.size()):
        raise RuntimeError(
            f"{trainer} takes this process for rank {rank} of {size}, but it is rank {bf.rank()} "
            f"of {bf.size()} in the gossip job; {advice}"
        )


def check_all_are_at(place: str) -> bool:
    """Collective. Under DDP one rank may evaluate or save alone, so programs often do. Returns
    False if this rank is `WAITING` for others, which are saving the model."""
    advice = (
        f"every rank must take part in {place}, not only the main process, since the ranks' models "
        "differ"
    )
    try:
        places = bf.allgather_object(place, name="the trainer's meeting of all ranks")
    except (bf.StallError, bf.PeerLostError) as error:
        raise type(error)(f"{error}; {advice}") from None
    if any({WAITING, saving} == set(places) for saving in _SAVING):
        return place != WAITING
    if other := next((it for it in places if it != place), None):
        raise bf.MismatchError(
            f"rank {bf.rank()} is in {place}, but another is in {other}; all ranks must evaluate "
            "and save together, not only the main process, since their models differ"
        )
    return True
