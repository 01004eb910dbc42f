"""Predicts step times from latency and bandwidth, checks them on shaped links, and scales them up.

It reads what `make bench-cluster` has measured.
"""

from collections.abc import Iterator
from statistics import mean
from typing import NamedTuple

from tables import HOSTS, RATES, latest, link_name, publish

MIB = 1 << 20

# Bluefog's published setting: ResNet-50 in batches of 64, on machines of 8 V100s.
GPUS, GPUS_PER_MACHINE, BYTES_PER_SECOND = 128, 8, 25e9 / 8
MODEL_BYTES = 4 * 25_557_032
#: In milliseconds, from the 4,310.6 images a second that it gives for 16 GPUs.
COMPUTATION = 1e3 * 64 / (4310.6 / 16)


class Link(NamedTuple):
    """Times are in milliseconds."""

    latency: float
    bytes_per_millisecond: float

    def gossip(self, size: float) -> float:
        return self.latency + size / self.bytes_per_millisecond

    def ring_allreduce(self, size: float, ranks: int) -> float:
        return 2 * (ranks - 1) * self.gossip(size / ranks)


def measured_link(rate: int, library: str = "ours") -> Link:
    """From the smallest exchange and the largest."""
    times = latest(f"An exchange at {link_name(rate)}")
    latency = times["4 B"][library]
    return Link(latency, 16 * MIB / (times["16 MiB"][library] - latency))


def checks(rate: int) -> Iterator[tuple[str, float, float]]:
    """What was timed and not used in the fit, its prediction, and its time."""
    ours, gloo = measured_link(rate), measured_link(rate, "Gloo")
    exchanges, steps = (latest(f"{it} at {link_name(rate)}") for it in ("An exchange", "A step"))
    alone, size = steps["alone"]["step"], steps["alone"]["MiB"] * MIB
    yield "exchange of 4 MiB", ours.gossip(4 * MIB), exchanges["4 MiB"]["ours"]
    allreduce = exchanges["16 MiB"]["Gloo's allreduce"]
    yield "Gloo's allreduce of 16 MiB", gloo.ring_allreduce(16 * MIB, HOSTS), allreduce
    for name, transfer in {
        "adapt_then_combine": ours.gossip(size),
        "adapt_then_combine, bfloat16": ours.gossip(size / 2),
        "DDP": gloo.ring_allreduce(size, HOSTS),
    }.items():
        yield f"step of {name}", alone + transfer, steps[name]["step"]


def projection() -> Iterator[tuple[str, dict[str, float]]]:
    """The GPUs of a machine share its link, and traffic inside a machine is taken to be free."""
    rate = max(RATES)
    measured = measured_link(rate)
    link = Link(
        measured.latency, measured.bytes_per_millisecond * BYTES_PER_SECOND / (rate * 125e3)
    )
    shares = latest(f"The transfer that is hidden at {link_name(rate)}")["16 MiB, asleep"]
    hidden = shares["adapt_with_combine"] / 100
    # In each round of the one-peer exponential graph, so many messages leave a machine.
    leaving = [min(1 << hop, GPUS_PER_MACHINE) for hop in range((GPUS - 1).bit_length())]
    rounds = {
        "one peer": [link.gossip(count * MODEL_BYTES) for count in leaving],
        "one peer, bfloat16": [link.gossip(count * MODEL_BYTES / 2) for count in leaving],
        "hierarchical, one peer": [link.gossip(MODEL_BYTES)],
        "ring allreduce": [link.ring_allreduce(MODEL_BYTES, GPUS)],
    }
    for name, transfers in rounds.items():
        exposed = mean(it - min(hidden, 1) * min(it, COMPUTATION) for it in transfers)
        figures = {
            "transfer, ms": mean(transfers),
            "scaling without overlap, %": 100 * COMPUTATION / (COMPUTATION + mean(transfers)),
            "with overlap, %": 100 * COMPUTATION / (COMPUTATION + exposed),
        }
        yield name, figures


if __name__ == "__main__":
    rows = [
        (f"{link_name(rate)}: {name}", {"predicted": predicted, "measured": measured})
        for rate in RATES
        for name, predicted, measured in checks(rate)
    ]
    publish("The model against the links", rows, [("predicted", "measured")], "milliseconds")
    publish(f"A projection, not a measurement: {GPUS} GPUs at 25 Gbit/s", projection())
