"""MOON (Li, He and Song, 2021): a client's features are drawn to the global model's, and away from its own last.

    L = CE + μ·softplus((cos(z, z_previous) − cos(z, z_global)) / T)

Departures: z is the input of the model's last linear layer. The paper adds a projection head, which would give MOON
another model than the methods it is compared with. And the term is left out in a client's first round, where the
authors' code takes the untrained model for the previous one.
"""

from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize, softplus

from fedley.methods.shared.once import cached_in_fit
from fedley.methods.shared.requirements import require_features
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Server
from fedley.training.network import Outputs
from fedley.training.samples import Batch


class Moon(Part):
    """Contrasts a client's features with the global model's and its previous model's."""

    mu: float = Field(1, ge=0, description="The contrast's weight; 0 is FedAvg.")
    temperature: float = Field(0.5, gt=0, description="Divides the cosines.")

    def check(self, server: Server) -> None:
        require_features(server.model, self.name)

    def penalty(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        if "previous" not in client.state:
            return outputs.logits.new_zeros(())
        return self.mu * contrast(outputs.features, cached_in_fit(client, _gaps)[batch.positions], self.temperature)

    def report(self, client: Client) -> None:
        client.state["previous"] = client.model.snapshot()


def contrast(features: Tensor, gaps: Tensor, temperature: float) -> Tensor:
    """The contrastive loss. `gaps` are the previous model's unit features less the global model's."""
    return softplus((_unit(features) * gaps).sum(1) / temperature).mean()


def _gaps(client: Client) -> Tensor:
    previous = client.frozen(client.state["previous"])
    return _unit(previous.features(client.trained_on)) - _unit(client.received.features(client.trained_on))


def _unit(features: Tensor) -> Tensor:
    return normalize(features.flatten(1), eps=1e-8)
