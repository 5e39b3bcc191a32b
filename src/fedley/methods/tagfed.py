"""TagFed (Wang, Liu and Li, CVPR 2024): traceable federated continual learning.

No weights are averaged, and there is no global model. Each client cuts a sub-model for each task from a network of
its own (shared/submodels.py). A new task trains the free weights, then prunes them by magnitude to 1/(tasks left)
of each layer's. It reuses earlier tasks' frozen weights through a learnt binary mask. A task that recurs retrains a
copy of its own weights.

In a round a client trains on its labels, and uploads each sample's features, logits and label. The server trains
that task's own model on them and returns its logits, and the client trains again. Each side is the other's teacher:

    L = (1 − β)·mean_i Σ_c BCE(z_ic, onehot_ic) + β·τ²·KD_τ        over the task's classes

Without task ids a client runs all its sub-models and takes the highest σ(z). It learns only the classes that it
holds samples of, so label skew caps its score on everyone's data.

Departures from the authors' code (P0werWeirdo/TagFCL): there every client trains on a task's whole training set, and is
scored with task ids; here it has its own samples, and the main scores use none. The losses are summed over classes, and
the optimiser is the run's. The features are the input of the head, and the server's models are small MLPs that make 2
passes a round, not 20. Pruning takes equal steps, one a round from the first, and freed weights restart from their
initial values. The mask learns throughout a task's first stage, not just until pruning starts, and not when the task
recurs. A task's biases and norms start afresh, not from the last task's. Tasks recur only as the stream has them, not
after every round. Where tasks are domains, the stages left stand for the tasks left, so if they recur some weights are
never used. Where task orders differ, the server keeps each task's model for the clients that come to it later.

Pruning that is left when a task ends is not followed by training. A client that is never heard in a stage has no
sub-model for that task.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import linear

from fedley.methods.shared import submodels
from fedley.methods.shared.losses import distillation, sigmoid_loss
from fedley.methods.shared.once import cached_in_fit
from fedley.methods.shared.requirements import classifier
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.training.network import MASKED, Network, Outputs
from fedley.training.optimiser import descend
from fedley.training.samples import Batch, Indices, Samples, SampleSource

SERVER_WIDTH, SERVER_BATCH = 128, 128
#: For each split that is scored, finished sub-models' logits, by the digests of their weights, classes and rows.
_KNOWN_LOGITS = WeakKeyDictionary[SampleSource, dict[tuple[bytes, ...], Tensor]]()
#: The most values kept for one split, which take 64 MB.
_MOST_KNOWN = 1 << 24


@dataclass(frozen=True)
class _Goal:
    """What a client's training samples should give."""

    classes: Tensor
    targets: Tensor
    #: The server's logits, and 1 for each sample that has any: one that another part adds has none.
    taught: tuple[Tensor, Tensor] | None


class TagFed(Part):
    """Prunes a sub-model for each task, and distils to and from the server."""

    name = "tagfed"
    against_forgetting = True
    needs_one_class = True
    personal = True
    fits = True

    beta: float = Field(0.1, ge=0, le=1, description="β, the distillation's share of the loss.")
    temperature: float = Field(5, gt=0, description="τ, the distillation's temperature.")
    mask_lr: float = Field(1e-4, ge=0, description="Adam's rate for the mask over earlier weights.")
    pruning_rounds: int = Field(4, ge=1, description="The rounds over which a task is pruned.")
    server_epochs: int = Field(2, ge=1, description="The server's passes over a round's uploads.")

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "In place of weights, clients send every sample's features, logits and label."}

    def reveals(self) -> str:
        return "every sample's features, logits and label"

    def loss(
        self, logits: Tensor, targets: Tensor, teacher: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if teacher is None:
            return sigmoid_loss(logits, targets)
        distilled = self.temperature**2 * distillation(logits, teacher, self.temperature, weights)
        return torch.lerp(sigmoid_loss(logits, targets), distilled, self.beta)

    # On a client.

    def _learn(self, client: Client) -> Message:
        state, task, model = client.state, client.task, client.model
        if f"{task}.uses" not in state:
            submodels.claim(state, task, model.snapshot(), self._layers(model))
            state[f"{task}.classes"], state["growing"] = client.classes, task
            if len(list(submodels.tasks_in(state))) > 1:
                state["scores"] = torch.full_like(model.parameters, submodels.FIRST_SCORE)
        elif "growing" not in state and f"{task}.copy" not in state:
            state[f"{task}.copy"] = state["weights"][state["tags"] == task]
        self._fit(client)
        width = len(client.classes)
        both = model.infer(client.samples, lambda inputs: _side_by_side(model(inputs), client.classes))
        places = (client.samples.labels[:, None] == client.classes).argmax(1)
        return {"logits": both[:, :width], "features": both[:, width:], "labels": places}

    def _distil(self, client: Client) -> None:
        self._prune(client, client.inbox["progress"])
        self._fit(client)

    def end_task(self, client: Client) -> None:
        self._prune(client, 1.0)
        for key in ("growing", "scores", "pruned"):
            client.state.pop(key, None)

    def _prune(self, client: Client, progress: float) -> None:
        state = client.state
        if "growing" in state and progress > state.get("pruned", 0):
            share = 1 - progress * (1 - 1 / _tasks_left(client))
            submodels.prune(state, client.task, self._layers(client.model), share)
            state["pruned"] = progress

    def _fit(self, client: Client) -> None:
        state, task, model = client.state, client.task, client.model
        model.restore(submodels.assemble(state, task))
        count, tags, scores = len(model.parameters), state["tags"], state.get("scores")
        own, earlier = tags == task, (tags >= 0) & (tags != task)
        frozen = state["weights"] * (submodels.uses(state, task) & earlier if scores is None else earlier)
        movable = own | (tags == submodels.PRIVATE)
        client.scratch["mask"] = submodels.Mask(movable[:count], frozen[:count], scores, self.mask_lr)
        client.fit()
        submodels.store(state, task, model.snapshot())
        if scores is not None:
            earlier[:count] &= scores > submodels.THRESHOLD
            submodels.set_uses(state, task, own | earlier)

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        goal = cached_in_fit(client, self._goal)
        taught = [each[batch.positions] for each in goal.taught or ()]
        return self.loss(outputs.logits.index_select(1, goal.classes), goal.targets[batch.positions], *taught)

    def gradients(self, client: Client, gradient: Tensor) -> None:
        client.scratch["mask"].learn(gradient)

    def after_step(self, client: Client) -> None:
        client.scratch["mask"].impose(client.model.parameters)

    def _goal(self, client: Client) -> _Goal:
        samples, own, device = client.trained_on, client.samples.rows, client.device
        targets = torch.tensor(samples.labels[:, None] == client.classes, device=device).float()
        taught = None
        if "logits" in client.inbox:
            order = np.argsort(own)
            places = order[np.searchsorted(own, samples.rows, sorter=order) % len(own)]
            taught = client.inbox["logits"][places], torch.tensor(own[places] == samples.rows, device=device).float()
        return _Goal(torch.tensor(client.classes, device=device), targets, taught)

    def _layers(self, model: Network) -> list[slice]:
        return submodels.shared_layers(model, classifier(model, self.name).weight)

    # On the server.

    def check(self, server: Server) -> None:
        classifier(server.model, self.name)

    def begin_stage(self, server: Server) -> None:
        server.state["first_round"] = server.round

    def round(self, server: Server) -> None:
        progress = min(1.0, (server.round - server.state["first_round"] + 1) / self.pruning_rounds)
        groups: dict[int, dict[int, Message]] = {}
        for reply in server.ask(self._learn):
            groups.setdefault(int(server.tasks[reply.client]), {})[reply.client] = reply.message
        taught: dict[int, Tensor] = {}
        for task, uploads in groups.items():
            logits = self._teach(server, task, list(uploads.values()))
            taught.update(zip(uploads, logits.split([len(each["labels"]) for each in uploads.values()]), strict=True))
        list(server.ask(self._distil, taught, lambda client: {"logits": taught[client], "progress": progress}))

    def _teach(self, server: Server, task: int, uploads: list[Message]) -> Tensor:
        """Train a task's model, which lasts across stages, on its group's uploads. Returns its logits of them."""
        features, logits = (torch.cat([each[key] for each in uploads]) for key in ("features", "logits"))
        targets = torch.eye(logits.shape[1], device=server.device)[np.concatenate([each["labels"] for each in uploads])]
        keys = [f"{task}.{name}" for name in ("hidden.weight", "hidden.bias", "head.weight", "head.bias")]
        if keys[0] not in server.state:
            layers = torch.nn.Linear(features.shape[1], SERVER_WIDTH), torch.nn.Linear(SERVER_WIDTH, logits.shape[1])
            server.state.update(zip(keys, (each for layer in layers for each in layer.parameters()), strict=True))
        tensors = [server.state[key].detach().requires_grad_() for key in keys]

        def model(inputs: Tensor) -> Tensor:
            return linear(linear(inputs, *tensors[:2]).relu(), *tensors[2:])

        rng = server.rng(task)
        for _ in range(self.server_epochs):
            for some in torch.tensor(rng.permutation(len(features)), device=server.device).split(SERVER_BATCH):
                with torch.enable_grad():
                    gradients = torch.autograd.grad(
                        self.loss(model(features[some]), targets[some], logits[some]), tensors
                    )
                with torch.no_grad():
                    descend(tensors, gradients, server.lr)
        return model(features).detach()

    # Prediction, with one client's state.

    def predictor(self, model: Network, state: Message, inputs: Tensor) -> Tensor:
        return _highest(model, state, len(inputs), lambda task: _logits(model, state, task, inputs))

    def task_predictor(self, model: Network, state: Message, inputs: Tensor, tasks: Tensor) -> Tensor:
        scores = torch.full((len(inputs), model.spec.outputs), MASKED, device=model.device)
        for task in set(tasks.tolist()).intersection(submodels.tasks_in(state)):
            own = _spread(model, state, task, _logits(model, state, task, inputs))
            scores = torch.where(tasks[:, None] == task, own, scores)
        return scores

    def _predict_all(self, model: Network, state: Message, samples: Samples) -> Tensor:
        """Every stage scores the same samples, so a finished sub-model runs on them once."""
        if type(self).predictor is not TagFed.predictor:
            return super()._predict_all(model, state, samples)
        known = _KNOWN_LOGITS.setdefault(samples.source, {})

        def logits_of(task: int) -> Tensor:
            classes = state[f"{task}.classes"]
            with submodels.loaded(model, state, task):
                arrays = model.snapshot().cpu().numpy(), classes, samples.rows
                key = tuple(sha256(each.tobytes()).digest() for each in arrays)
                logits = known[key] if key in known else model.logits(samples)[:, classes]
            finished = state.get("growing") != task and f"{task}.copy" not in state
            if finished and sum(map(Tensor.numel, [logits, *known.values()])) <= _MOST_KNOWN:
                known[key] = logits
            return logits

        return _highest(model, state, len(samples), logits_of)


def _logits(model: Network, state: Message, task: int, inputs: Tensor) -> Tensor:
    with submodels.loaded(model, state, task):
        return model(inputs).logits[:, state[f"{task}.classes"]]


def _spread(model: Network, state: Message, task: int, logits: Tensor) -> Tensor:
    """A sub-model's logits among all the classes."""
    scores = torch.full((len(logits), model.spec.outputs), MASKED, device=model.device)
    scores[:, state[f"{task}.classes"]] = logits
    return scores


def _highest(model: Network, state: Message, count: int, logits_of: Callable[[int], Tensor]) -> Tensor:
    scores = torch.full((count, model.spec.outputs), MASKED, device=model.device)
    for task in submodels.tasks_in(state):
        scores = torch.maximum(scores, _spread(model, state, task, logits_of(task)))
    return scores


def _tasks_left(client: Client) -> int:
    """The tasks that may yet need free weights, the current one included. One that recurs needs none."""
    # Classes do not tell how many tasks there are where those are domains.
    tasks = int(client.task_of_class.max()) + 1 if client.task_of_class.any() else client.stages
    others = len(list(submodels.tasks_in(client.state))) - 1
    return min(tasks - others, client.stages - client.stage)


def _side_by_side(outputs: Outputs, classes: Indices) -> Tensor:
    return torch.cat([outputs.logits[:, classes], outputs.features], 1)
