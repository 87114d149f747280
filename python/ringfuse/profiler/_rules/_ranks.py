"""The rules that compare ranks, or look at their collectives."""

from __future__ import annotations

import collections
import math
import statistics

import numpy as np

from ..._rules.parameters import Count
from .._profile import Profile, listed
from .._ranks import EVALUATION, OWN_PHASES, Rank
from ._rule import Finding, NoData, Rule, percent

_IN_PHASE = {
    "data": ("loading data", "Look at its share of the data, its disk and its loader's workers."),
    "other": (
        "the script's own code between passes",
        "Look for work that only this rank does, such as logging or saving, and do it less often.",
    ),
    EVALUATION: ("evaluation", "Share the evaluation among the ranks."),
}
_INT8_BYTES = 66 / 64  # For each value, with its share of a block's scale.
_ON_A_SLOW_DEVICE = (
    "Look for larger batches or longer inputs on it, or a slower or shared processor on its host."
)


class OfCollectives(Rule):
    _IS_STRETCHED = True

    def _peers(self, profile: Profile) -> list[Rank]:
        ranks = [rank for rank in self._steady_ranks(profile) if rank.sums["transfers"]]
        if not ranks or ranks[0].about["ranks"] == 1:
            raise NoData("no steps had collectives between several ranks that ran on Ringfuse")
        return sorted(ranks, key=lambda rank: -rank.share(*OWN_PHASES))


class Straggler(OfCollectives):
    """One rank is late, and the others wait for it."""

    threshold: float = 15

    def judge(self, profile: Profile) -> Finding | None:
        late, *others = self._peers(profile)
        if not others:
            raise NoData("the steps of only one rank are there")

        def lead(*phases: str) -> float:
            # A quartile, since a whole host's ranks may be late.
            usual = np.percentile([rank.share(*phases) for rank in others], 25)
            return late.share(*phases) - float(usual)

        lost, phase = lead(*OWN_PHASES), max(OWN_PHASES, key=lead)
        self.details = {"rank": late.number, "phase": phase, "percent": 100 * lost}
        if 100 * lost < self.threshold:
            return self._judge_gpus([late, *others])
        where, advice = _IN_PHASE.get(phase, (f"the {phase} phase", _ON_A_SLOW_DEVICE))
        evidence = (
            f"It spends {late.amount(late.share(phase))} there, and the others "
            f"{late.amount(late.share(phase) - lead(phase))}, so they wait for it for "
            f"{percent(lost)} of the time."
        )
        behind = late.share(*OWN_PHASES) - lost / 4
        if alike := sorted(rank.number for rank in others if rank.share(*OWN_PHASES) > behind):
            evidence += f" Nearly as late: {listed('rank', alike)}."
        if phase == "data":  # Dataloader says more about it, and so comes first.
            lost = min(lost, 0.99 * late.share("data"))
        cause = f"Rank {late.number} on {late.host} is {late.amount(lost)} late, in {where}."
        return Finding(cause, evidence, advice, lost * late.seconds, late.number)

    def _judge_gpus(self, ranks: list[Rank]) -> Finding | None:
        """The hosts run ahead of their GPUs, so a slow GPU shows in no phase."""
        if not _has_gpu_delays(ranks):
            return None
        late, *rest = sorted(ranks, key=_gpu_delay)
        # A rank with other collectives, as in another stage of a pipeline, has other delays.
        others = [
            r for r in rest if math.isclose(r.share("bytes"), late.share("bytes"), rel_tol=0.05)
        ]
        if not others:
            return None
        usual = float(np.percentile(list(map(_gpu_delay, others)), 75))
        lost = usual - _gpu_delay(late)
        if 100 * lost < self.threshold:
            return None
        self.details = {"rank": late.number, "phase": "gpu", "percent": 100 * lost}
        return Finding(
            f"The GPU of rank {late.number} on {late.host} is {late.amount(lost)} late.",
            f"The others wait for it for at least {percent(lost)} of the time. They do so in "
            "NCCL's kernels, and so seem busy.",
            "Look for larger batches or longer inputs on it, another process on that GPU, or "
            "clocks that heat or a power limit has lowered: see `nvidia-smi -q -d PERFORMANCE`.",
            lost * late.seconds,
            late.number,
        )


def _has_gpu_delays(ranks: list[Rank]) -> bool:
    """False on CPUs. On GPUs, a delay that was never measured must not pass for none."""
    on_gpus = all(rank.sums["gpu_transferring"] for rank in ranks)
    if on_gpus and not all(map(_gpu_delay, ranks)):
        raise NoData("what these GPUs wait for is not measured; see the timeline's GPU tracks")
    return on_gpus


def _gpu_delay(rank: Rank) -> float:
    return rank.share("gpu_delay")


class SmallCollectives(OfCollectives):
    """Many small collectives block one after another, where one fused call would do."""

    threshold: float = 15
    min_calls: Count = 10

    def judge(self, profile: Profile) -> Finding | None:
        # The last to arrive waits for nothing but the calls themselves.
        rank = min(self._peers(profile), key=lambda rank: rank.share("small_calling"))
        calls, lost = _small_calls(rank), rank.share("small_calling")
        self.details = {"calls": calls, "percent": 100 * lost}
        if calls < self.min_calls or 100 * lost < self.threshold:
            return None
        each = 1e6 * rank.sums["small_calling"] / rank.sums["small_calls"]
        rate = f"{calls:.0f} a step" if rank.steps else f"{10 * calls:.0f} a second"
        return Finding(
            f"Small blocking collectives, {rate}, take {percent(lost)} of the time.",
            f"Each moves at most 64 KiB and takes {each:.0f} µs, so {rank.amount(lost)}.",
            "Send them together with grouped_allreduce, or start them all with allreduce_async "
            "before waiting for any.",
            lost * rank.seconds,
        )


def _small_calls(rank: Rank) -> float:
    """In a step, for which a tenth of a second stands where there are none."""
    return rank.sums["small_calls"] / (rank.steps or 10 * rank.seconds)


class CommunicationBound(OfCollectives):
    """Training waits for transfers that no computation hides."""

    threshold: float = 20

    def judge(self, profile: Profile) -> Finding | None:
        peers = self._peers(profile)
        rank = peers[0]  # The latest, whose transfers wait for nobody.
        lost = rank.share("transfer")
        if _small_calls(rank) >= SmallCollectives.min_calls:
            lost = max(0, lost - rank.share("small_blocked"))
        # A job on GPUs may have CPU tensors too, whose transfers hold up its hosts.
        last_gpu = min(peers, key=_gpu_delay)
        lost_on_gpus = min(_gpu_delay(last_gpu), last_gpu.share("gpu_transferring"))
        on_gpus = (lost_on_gpus > lost or 100 * lost < self.threshold) and _has_gpu_delays(peers)
        if on_gpus:
            rank, lost = last_gpu, lost_on_gpus
        sums = rank.sums
        transferring = sums["gpu_transferring" if on_gpus else "transferring"]
        speed = sums["bytes"] / (transferring or 1)
        self.details = {"percent": 100 * lost, "bytes_per_second": speed}
        if 100 * lost < self.threshold:
            return None
        is_network = sums["network_bytes"] > sums["bytes"] / 2
        size = sums["bytes"] / (rank.steps or rank.seconds) / 1e6
        if sums["compressible_bytes"] > sums["bytes"] / 2:
            compression = self._advise_compression(rank, lost, transferring / rank.seconds, on_gpus)
        elif is_network:
            narrower = " If it is compressed, int8 halves fp16's bytes, and int4 halves int8's."
            compression = "Little of it is uncompressed float32 sums." + narrower * (not on_gpus)
        else:
            compression = "Compression would not help, since the ranks share memory."
        if on_gpus:
            link, hint = (
                "NCCL",
                " If the links should be faster, NCCL_DEBUG=INFO shows which it uses.",
            )
        elif is_network:
            link, hint = "the network", " If the link should be faster, see --network-interfaces."
        else:
            link, hint = "shared memory", ""
        return Finding(
            f"Training waits for transfers for {'at least ' * on_gpus}{percent(lost)} of the time, "
            f"{rank.amount(lost)}.",
            f"They move {size:.3g} MB a {'step' if rank.steps else 'second'} over "
            f"{link}, at {speed / 1e6:.4g} MB/s "
            f"({8 * speed / 1e6:,.0f} Mbit/s).",
            f"{compression} Twice the batch, or backward_passes_per_step=2, would save "
            f"{percent(lost / 2)} of an epoch.{hint}",
            lost * rank.seconds,
        )

    def _advise_compression(
        self, rank: Rank, lost: float, transferring: float, on_gpus: bool
    ) -> str:
        name, shrunk_to = ("fp16", 1 / 2) if on_gpus else ("int8", _INT8_BYTES / 4)
        sums = rank.sums
        share_left = 1 - (1 - shrunk_to) * sums["compressible_bytes"] / sums["bytes"]
        left = transferring * share_left
        # Computation hides as much as before, but never a step's last transfer.
        last = left * min(1, (rank.steps or sums["transfers"]) / sums["transfers"])
        least = max(0, lost - max(left - (transferring - lost), last))
        # A link that a token bucket limits, as in clouds, makes up for its idle time, so that all
        # the computation is hidden. A profile cannot tell which kind it is.
        most = max(least, min(lost, 1 - share_left))
        saved = (least + most) / 2
        flag = f"`ringfuse run --compression {name}`, or RINGFUSE_COMPRESSION={name},"
        if not rank.steps:
            return f"For gradients, {flag} would save {percent(saved)} of the time."
        step = rank.seconds / rank.steps
        self.details |= {"compression": name, "predicted_step_seconds": step * (1 - saved)}
        return (
            f"With {flag} a step would take about {1e3 * step * (1 - saved):,.0f} ms in place of "
            f"{1e3 * step:,.0f}."
        )


def _queuing(ranks: list[Rank]) -> float:
    """The share of the time in which their threads wanted a core and had none."""
    queued = sum(rank.sums["queued"] for rank in ranks)
    return queued / ((queued + sum(rank.sums["running"] for rank in ranks)) or 1)


def _busy_threads(rank: Rank) -> float:
    """A pool may pass its work round, so that none of its threads is busy for long."""
    wanting_a_core = (rank.sums["running"] + rank.sums["queued"]) / rank.seconds
    return float(max(rank.about.get("busy_threads", 0), wanting_a_core))


def _lost_to_queuing(ranks: list[Rank]) -> float:
    """OpenMP's threads spin for one that has no core. TensorFlow's sleep, so two may share one."""
    is_patient = all(rank.about.get("framework") == "tensorflow" for rank in ranks)
    return max(0, 2 * _queuing(ranks) - 1) if is_patient else _queuing(ranks)


def _could_cause(threads: int, cores: int, queuing: float) -> bool:
    """Whether so many threads account for a third of the queuing, or more.

    By themselves, `threads - cores` of them queue while `cores` run. To outnumber the cores is not
    enough: among other programs, a thread that only wakes often queues so long that it seems busy.
    """
    return threads > cores and 3 * (threads - cores) * (1 - queuing) >= cores * queuing


class CoreOversubscription(Rule):
    """More threads want to run than there are cores."""

    threshold: float = 40

    def judge(self, profile: Profile) -> Finding | None:
        by_host = collections.defaultdict(list)
        for rank in self._steady_ranks(profile):
            if rank.sums["running"]:
                by_host[rank.host].append(rank)
        if not by_host:
            raise NoData("the run is too short, or the kernel does not say how long threads queue")
        host, ranks = max(by_host.items(), key=lambda item: _lost_to_queuing(item[1]))
        self.details = {"host": host, "percent": 100 * (share := _lost_to_queuing(ranks))}
        if 100 * share < self.threshold:
            return None
        # Ranks that mostly wait for something else lose no more time than they queue for.
        lost = min(share, max(rank.share("queued") for rank in ranks))
        self.details["percent_of_time"] = 100 * lost
        threads = {rank.number: _busy_threads(rank) for rank in ranks}
        cores, busy = max(rank.about["cores"] for rank in ranks), round(sum(threads.values()))
        queuing = _queuing(ranks)
        is_own = _could_cause(busy, cores, queuing)
        most, *rest = sorted(threads, key=lambda number: -threads[number])
        is_alone = is_own and all(threads[most] >= 1.5 * threads[number] for number in rest)
        return Finding(
            f"Threads on {host} queue for a core for {percent(queuing)} of their busy time.",
            f"Its ranks keep {busy} thread{'s' * (busy != 1)} busy "
            f"on {cores} core{'s' * (cores != 1)}"
            + (f", {threads[most]:.0f} of them in rank {most}." if is_alone and rest else "."),
            "Run fewer ranks or threads there: see OMP_NUM_THREADS, torch.set_num_threads and "
            "TF_NUM_INTRAOP_THREADS."
            if is_own
            else "Something else takes the cores: look at the loader's workers and other programs.",
            lost * statistics.median(rank.seconds for rank in ranks),
            most if is_alone else None,
        )
