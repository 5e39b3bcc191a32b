"""FedLAW (Li et al., 2023): the server learns the weights, and a factor that shrinks the model, on its proxy.

    x ← γ · Σ λ_k·y_k        γ = exp(s), λ = softmax(u), from s = 0 and u = ln p in every round

Departures: the proxy is held out of the training data, where the authors take it from the test set; and batch
norm's statistics are estimated again on the proxy after the merge, since γ has changed what they describe.
"""

from collections.abc import Iterator, Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.inversion import tracking_norms
from fedley.methods.shared.requirements import require_proxy
from fedley.methods.shared.robust import deltas_of
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server
from fedley.training.batches import LocalConfig
from fedley.training.eager import training_batches
from fedley.training.optimiser import flat_gradient
from fedley.training.samples import Batch

BETAS = (0.5, 0.999)
EPOCHS_TO_HALVE = 20


class FedLAW(Part):
    """Learns the updates' weights and a shrinking factor on a proxy set."""

    name = "fedlaw"
    scores_models = True

    epochs: int = Field(20, ge=0, description="The server's passes over the proxy; 0 is FedAvg.")
    lr: float = Field(0.01, gt=0, description="Adam's rate for the weights.")
    batch_size: int = Field(128, ge=1, description="Proxy samples in a step.")

    def assumptions(self) -> dict[str, str]:
        return {"proxy_data": "The server learns the weights on labelled samples of its own."}

    def check(self, server: Server) -> None:
        require_proxy(server, self.name)

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, list[float]]:
        model = server.model
        start = model.parameters.clone()
        deltas = torch.stack(deltas_of(replies))
        scale = start.new_zeros((), requires_grad=True)
        scores = start.new_tensor([reply.weight for reply in replies]).log().requires_grad_()
        optimiser = torch.optim.Adam([scale, scores], betas=BETAS)
        with server.timed("learning"), torch.enable_grad(), model.fast_products(self.batch_size):
            for epoch in range(self.epochs):
                optimiser.param_groups[0]["lr"] = self.lr / 2 ** (epoch // EPOCHS_TO_HALVE)
                for batch in self._proxy_batches(server, epoch):
                    merged = scale.exp() * torch.addmv(start, deltas.T, scores.softmax(0))
                    model.parameters.copy_(merged.detach())
                    loss = server.loss_of(model(batch.inputs).logits, batch.labels)
                    optimiser.zero_grad()
                    merged.backward(flat_gradient(model, loss))
                    optimiser.step()
        model.parameters.copy_(start)
        shrink, weights = scale.detach().exp(), scores.detach().softmax(0)
        server.note("gamma", shrink.item())
        return shrink * (weights @ deltas) + (shrink - 1) * start, weights.tolist()

    @torch.no_grad()
    def end_round(self, server: Server) -> None:
        norms = tracking_norms(server.model)
        if not (norms and self.epochs and len(server.proxy) > 1):
            return
        momenta, seen = [layer.momentum for layer in norms], 0
        for batch in self._proxy_batches(server, "statistics"):
            seen += len(batch)
            for layer in norms:
                layer.momentum = len(batch) / seen
            server.model(batch.inputs)
        for layer, momentum in zip(norms, momenta, strict=True):
            layer.momentum = momentum

    def _proxy_batches(self, server: Server, purpose: int | str) -> Iterator[Batch]:
        config = LocalConfig(self.lr, self.batch_size)
        batches = config.draw(server.proxy, server.rng(purpose), bool(server.model.batch_norms))
        return training_batches(server.model, batches)
