"""GLFC's proxy server, which LGA shares: it rebuilds clients' prototypes, and by them picks the next teacher."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.memory import ReplayPart, remember_by_herding
from fedley.methods.shared.prototypes import PrototypeEncoder
from fedley.methods.shared.requirements import classifier, require_values
from fedley.methods.shared.teachers import TeacherPart, hard_targets, set_teacher
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.server import Reply, Server
from fedley.parts.state import Message

#: The step that alters a prototype, as a share of the learning rate.
PERTURBATION_RATE = 0.1
#: The clients whose images are rebuilt in a minute or so, at two classes each.
QUICK_CLIENTS = 200
_WAITING = "gradients."


class ProxyServerPart(ReplayPart, TeacherPart):
    """Herded exemplars, and as teacher the last stage's best global model on that stage's prototypes."""

    needs_whole_model = needs_class_tasks = True

    proxy_server: bool = Field(True, description="Whether a proxy server picks the teacher.")
    perturbation_steps: int = Field(50, ge=0, description="SGD steps that disguise a prototype.")
    rebuild_steps: int = Field(250, ge=1, description="L-BFGS steps that rebuild a batch of images.")
    proxy_clients: int | None = Field(None, ge=1, description="The most clients that send prototypes in a stage.")

    def assumptions(self) -> dict[str, str]:
        sent = "Once a task, each client sends a gradient a class, from which the server rebuilds one of its samples."
        return super().assumptions() | ({"extra_uploads": sent} if self.proxy_server else {})

    def reveals(self) -> str | None:
        return "a gradient for each class, from which the server rebuilds one sample" if self.proxy_server else None

    def slowness(self, clients: int, input_shape: tuple[int, ...]) -> Iterator[str]:
        """A warning, if rebuilding would take far longer than training."""
        if self.proxy_server and not self.proxy_clients and clients > QUICK_CLIENTS and len(input_shape) == 3:
            yield (
                f"In each stage, {self.name}'s server rebuilds an image for every class of up to {clients:,} clients, "
                f"which is slow. With --set {self.name}.proxy_clients=50, only that many clients send prototypes."
            )

    # On a client.

    def report(self, client: Client) -> Message | None:
        if not self.proxy_server or client.state.get("reported") == client.stage:
            return None
        if self.proxy_clients and client.id not in client.inbox["invited"]:
            return None
        client.state["reported"] = client.stage
        return {"gradients": self._encoder(client).encode(*self._prototypes(client))}

    def end_task(self, client: Client) -> None:
        super().end_task(client)
        remember_by_herding(client)

    def _prototypes(self, client: Client) -> tuple[Tensor, Tensor]:
        """Each class's sample nearest its mean feature, moved to lower the local model's loss."""
        samples, model = client.samples, client.model
        features, nearest = model.features(samples), []
        for label in np.unique(samples.labels):
            places = np.flatnonzero(samples.labels == label)
            of_class = features[places.tolist()]
            nearest.append(places[int((of_class - of_class.mean(0)).norm(dim=1).argmin())])
        batch = samples.batch(np.array(nearest))
        inputs, targets = batch.inputs.requires_grad_(), hard_targets(batch.labels, len(client.task_of_class))
        for _ in range(self.perturbation_steps):
            logits = model.forward(inputs)
            # The sigmoid loss has this slope in the logits.
            (slope,) = torch.autograd.grad(logits, inputs, model.mask(logits.detach()).sigmoid() - targets)
            inputs.detach().sub_(slope, alpha=PERTURBATION_RATE * client.lr)
        return inputs.detach(), batch.labels

    # On the proxy server.

    def check(self, server: Server) -> None:
        classifier(server.model, self.name)
        if self.proxy_server:
            require_values(server, self.name, "rebuilds inputs from gradients", f"Set {self.name}.proxy_server = false")

    def send(self, server: Server) -> Message:
        if not (self.proxy_server and self.proxy_clients):
            return super().send(server)
        heard = server.state.get("heard", ())
        others = server.rng("invited").permutation(np.setdiff1d(server.cohort, heard))
        return {**super().send(server), "invited": others[: max(0, self.proxy_clients - len(heard))]}

    def receive(self, server: Server, reply: Reply) -> None:
        if "gradients" in reply.message:
            server.state[f"{_WAITING}{reply.client}"] = reply.message["gradients"]
            if self.proxy_clients:
                server.state["heard"] = np.array([*server.state.get("heard", ()), reply.client])

    def end_round(self, server: Server) -> None:
        state = server.state
        if waiting := [state.pop(key) for key in list(state) if key.startswith(_WAITING)]:
            gradients, encoder = torch.cat(waiting), self._encoder(server)
            rebuilt = {"inputs": encoder.rebuild(gradients, self.rebuild_steps), "labels": encoder.labels(gradients)}
            for key, new in rebuilt.items():
                state[key] = torch.cat([state[key], new]) if key in state else new
            # Scores on fewer prototypes cannot be compared with those to come, so the best is scored again.
            if "best" in state:
                latest = server.model.snapshot()
                server.model.restore(state["best"])
                state["best_score"] = self._score(server)
                server.model.restore(latest)
        if "labels" in state:
            state["rounds"] = state.get("rounds", 0) + 1
            score = self._score(server)
            server.note("proxy_accuracy", score)
            if self._is_candidate(state["rounds"]) and score >= state.get("best_score", 0):
                state["best"], state["best_score"] = server.model.snapshot(), score

    def end_stage(self, server: Server) -> None:
        best = server.state.get("best", server.model.snapshot())
        server.state.clear()
        set_teacher(server, best)

    @torch.no_grad()
    def _score(self, server: Server) -> float:
        outputs = [server.model(some) for some in server.state["inputs"].split(server.model.pass_size)]
        features, logits = torch.cat([each.features for each in outputs]), torch.cat([each.logits for each in outputs])
        return self._accuracy(server, features, logits, server.state["labels"])

    def _accuracy(self, server: Server, features: Tensor, logits: Tensor, labels: Tensor) -> float:
        return float((logits.argmax(1) == labels).float().mean())

    def _is_candidate(self, round_of_stage: int) -> bool:
        return True

    def _encoder(self, side: Context) -> PrototypeEncoder:
        return PrototypeEncoder(side.input_shape, len(side.task_of_class), side.seed("encoder"), side.device)
