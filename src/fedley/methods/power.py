"""POWER (Zhu, Hu and Wu, 2025), adapted from the nodes of one graph to whole samples, such as molecules.

A client keeps the samples that cover most of their like, by the mean of its own and the global model's features:

    L = β·loss(current) + (1 − β)·loss(kept)

The server averages by size, and then draws the result toward each client on what that client knows best. A *group* is
a class, or a task where samples have no one class, and n_kgi is client k's count of group g in stage i:

    u_kg = Σ_{i ≤ s} φ^(s−i)·n_kgi        v_kg = u_kg / Σ_j u_jg        L_server = Σ_k Σ_g v_kg·mean |z − z_k|

The mean is over the group's prototypes and all logits.

Departures: atoms' features are categories, which have no mean. So a prototype is a client's mean *features* of a group,
sent as it is in each round of its stage, and the server trains the last layer alone. The client's memory is the run's,
shared evenly by the groups, and in a multi-label task by the samples with and without a positive. β is 0.5, not 0.01.
The server shortens the move that its Adam steps make to the length with the least L_server, which thus never rises.
Taken whole, as in the authors' code, that move about triples the loss on molecules.

A client withholds the count and prototype of a group of which it has fewer than `FEWEST` samples.

At the default radius most molecules cover only themselves, and the choice among those is random.
"""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedley.core.errors import Refused
from fedley.core.randomness import keyed_rng
from fedley.core.sums import FEWEST
from fedley.methods.shared.memory import MemoryPart, evenly, not_remembered, remembered, task_classes
from fedley.methods.shared.requirements import classifier
from fedley.methods.shared.robust import deltas_of
from fedley.parts.client import Client
from fedley.parts.server import Reply, Server
from fedley.parts.state import Message
from fedley.training.network import Outputs
from fedley.training.samples import Batch, Indices, Origin, Samples

#: Coverage takes the distance of every pair.
MOST_CANDIDATES = 2_000
#: Enough for a mean, so that a round with few steps does not pass over all of a client's data.
MOST_IN_A_MEAN = 128
#: Adam's steps have a fixed size, which can be many times the clients' distance from each other.
MOVE_LENGTHS = (0, *(0.5**halvings for halvings in range(8)))
#: The columns of the server's table, which has a row for each prototype.
CLIENT, STAGE, GROUP, COUNT = range(4)


class Power(MemoryPart):
    """Adapts POWER: replays samples chosen by coverage, and distils last layers on prototypes."""

    needs_whole_model = wraps_loss = True
    scores_models = True

    beta: float = Field(0.5, ge=0, le=1, description="β, the current task's share of the loss.")
    radius: float = Field(0.1, ge=0, description="A sample's reach, relative to its group's mean distance.")
    decay: float = Field(0.3, ge=0, le=1, description="φ, what a stage's counts are worth a stage later.")
    server_steps: int = Field(3, ge=0, description="The server's Adam steps in a round.")
    server_lr: float = Field(0.01, gt=0, description="The rate of those steps.")

    def assumptions(self) -> dict[str, str]:
        sent = (
            "In each round, a client sends the count and the mean features of each class or domain that it is on, if "
            f"it has at least {FEWEST} samples of it."
        )
        return super().assumptions() | {"extra_uploads": sent}

    # On a client.

    def data(self, client: Client, samples: Samples) -> Samples:
        """The memory is repeated to the task's size, so that about half of every batch is from it."""
        kept = remembered(client)
        return samples + kept[np.resize(client.rng().permutation(len(kept)), client.size)] if len(kept) else samples

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        if not self.kept(client.state):
            return client.loss_of(outputs.logits, batch.labels)
        halves = (
            (self.beta, batch.places_of(Origin.REAL, Origin.SYNTHETIC)),
            (1 - self.beta, batch.places_of(Origin.REPLAYED)),
        )
        terms = [
            share * client.loss_of(outputs.logits[rows], batch.labels[rows]) for share, rows in halves if len(rows)
        ]
        return torch.stack(terms).sum()

    def report(self, client: Client) -> Message:
        client.state["local"] = client.model.snapshot()
        samples = client.samples
        of_sample = samples.labels if client.info.target.has_classes else np.full(len(samples), client.task)
        groups, counts = np.unique(of_sample, return_counts=True)
        groups, counts = groups[counts >= FEWEST], counts[counts >= FEWEST]
        if not len(groups):
            return {}
        # The difference of two sums must not be a few samples. So every round takes the same ones, and they are the
        # whole group or at least FEWEST short of it.
        order = keyed_rng(client.seed("prototypes", client.id, client.task)).permutation(len(samples))
        members = [order[of_sample[order] == group] for group in groups]
        members = [each[:MOST_IN_A_MEAN] if len(each) >= MOST_IN_A_MEAN + FEWEST else each for each in members]
        features = client.model.features(samples[np.concatenate(members)])
        means = torch.stack([rows.mean(0) for rows in features.split([*map(len, members)])])
        return {"groups": groups, "counts": counts, "means": means}

    def end_task(self, client: Client) -> None:
        state = client.state
        models = [client.model, *([client.frozen(state.pop("local"))] if "local" in state else [])]
        memory = remembered(client)
        again = client.tasks_of(memory) == client.task
        candidates = memory[again] + not_remembered(client)
        candidates = candidates[client.rng().permutation(len(candidates))]
        of_candidate = _cells(client, candidates)
        ranked = [memory[~again]]
        cells = [np.flatnonzero(of_candidate == cell)[:MOST_CANDIDATES] for cell in np.unique(of_candidate)]
        if cells:
            features = torch.stack([model.features(candidates[np.concatenate(cells)]) for model in models]).mean(0)
            for places, own in zip(cells, features.split([*map(len, cells)]), strict=True):
                ranked.append(candidates[places[cover(own, self.radius, client.memory)]])
        # Each cell's picks stay in their order, so that it loses its last ones to later tasks.
        pool = Samples.join(ranked)
        state["rows"] = pool.rows[evenly(_cells(client, pool), client.memory)]

    # On the server.

    def check(self, server: Server) -> None:
        if not all(tensor.requires_grad for tensor in classifier(server.model, self.name).parameters()):
            raise Refused("power's server trains the model's last layer, which is frozen. Let it train.")

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, list[float]]:
        if senders := [reply for reply in replies if reply.message]:
            self._keep_prototypes(server, senders)
        deltas, total = deltas_of(replies), 0.0
        mean = torch.zeros_like(deltas[0])
        for reply, delta in zip(replies, deltas, strict=True):
            total += reply.weight
            mean.lerp_(delta, reply.weight / total)
        if self.server_steps and "table" in server.state:
            shares = expertise(server.state["table"], [reply.client for reply in replies], server.stage, self.decay)
            self._distil(server, mean, deltas, torch.tensor(shares, dtype=mean.dtype).to(mean.device))
        return mean, [reply.weight / total for reply in replies]

    def _keep_prototypes(self, server: Server, replies: Sequence[Reply]) -> None:
        """A client's new ones replace those that it sent earlier in the stage."""
        state, tables, means = server.state, [], []
        if "table" in state:
            table = state["table"]
            stays = (table[:, STAGE] < server.stage) | ~np.isin(table[:, CLIENT], [each.client for each in replies])
            tables, means = [table[stays]], [state["means"][np.flatnonzero(stays).tolist()]]
        for reply in replies:
            sent = reply.message
            tables.append(np.stack(np.broadcast_arrays(reply.client, server.stage, sent["groups"], sent["counts"]), 1))
            means.append(sent["means"])
        state["table"], state["means"] = np.concatenate(tables), torch.cat(means)

    def _distil(self, server: Server, mean: Tensor, deltas: Sequence[Tensor], shares: Tensor) -> None:
        """Change the last layer's part of `mean`. It is linear, so logits differ by what the changes differ by."""
        model, prototypes = server.model, server.state["means"]
        head = classifier(model, self.name)
        shown = None if model.hidden is None else (~model.hidden).nonzero()[:, 0]
        order = [id(tensor) for tensor in model.trainable]

        def of_head(vector: Tensor) -> list[Tensor]:
            pieces = model.split(vector)
            return [pieces[order.index(id(tensor))] for tensor in (head.weight, head.bias) if tensor is not None]

        def loss_of(layer: Sequence[Tensor]) -> Tensor:
            total = shares.new_zeros(())
            for teacher, share in zip(teachers, shares, strict=True):
                apart = (ours - theirs for ours, theirs in zip(layer, teacher, strict=True))
                gaps = torch.nn.functional.linear(prototypes, *apart)
                total = total + (gaps if shown is None else gaps[:, shown]).abs().mean(1) @ share
            return total

        start, teachers = of_head(mean), [*map(of_head, deltas)]
        own = [piece.clone().requires_grad_() for piece in start]
        optimiser = torch.optim.Adam(own, lr=self.server_lr)
        with server.timed("distilling"):
            with torch.enable_grad():
                for _ in range(self.server_steps):
                    optimiser.zero_grad()
                    torch.autograd.backward(loss_of(own))
                    optimiser.step()
            moves = (
                [piece.lerp(trained.detach(), length) for piece, trained in zip(start, own, strict=True)]
                for length in MOVE_LENGTHS
            )
            best = min(moves, key=lambda layer: float(loss_of(layer)))
        for piece, moved in zip(start, best, strict=True):
            piece.copy_(moved)


def _cells(client: Client, samples: Samples) -> Indices:
    """The parts of the memory: each task's classes, or its samples without and with a positive."""
    if client.info.target.assays:
        return np.asarray(2 * client.tasks_of(samples) + (samples.targets() == 1).any(1).cpu().numpy())
    return task_classes(client, samples)


def expertise(table: Indices, clients: Sequence[int], stage: int, decay: float) -> np.ndarray:
    """Client × prototype: v_kg among these clients, spread over the group's prototypes."""
    _, groups, sizes = np.unique(table[:, GROUP], return_inverse=True, return_counts=True)
    worth = table[:, COUNT] * decay ** (stage - table[:, STAGE]).astype(float)
    known = np.stack([np.bincount(groups, worth * (table[:, CLIENT] == client)) for client in clients])
    totals = known.sum(axis=0)
    return np.asarray((known / np.where(totals > 0, totals, 1) / sizes)[:, groups])


def cover(features: Tensor, radius: float, count: int) -> Indices:
    """Greedily pick the samples that reach the most others that no earlier pick does. Ties go to the first."""
    points = features.flatten(1).cpu().double()
    distances = torch.cdist(points, points).fill_diagonal_(0).numpy()
    reaches = distances <= radius * distances.sum() / max(1, len(points) * (len(points) - 1))
    gains, uncovered = reaches.sum(axis=1), np.ones(len(points), bool)
    picks = np.empty(min(count, len(points)), np.int64)
    for turn in range(len(picks)):
        picks[turn] = pick = gains.argmax()
        gains -= reaches[reaches[pick] & uncovered].sum(axis=0)
        uncovered &= ~reaches[pick]
        gains[pick] = -1
    return picks
