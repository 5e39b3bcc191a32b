"""GLFC (Dong et al., CVPR 2022): global-local forgetting compensation.

    g_i = 1 − σ(z_i,y_i)        w_i = g_i / (the batch's mean g in i's group: replayed or new)
    L = ½·mean_i w_i·Σ_c BCE(z_ic, onehot_ic) + ½·mean_i Σ_c BCE(z_ic, q_ic)

q is the label, with σ(teacher's logits) for the teacher's classes outside the current task. With no teacher, L is
the first term at full weight; with nothing to replay, w = 1. Clients replay herded exemplars, and a proxy server
picks the teacher (shared/proxy.py).

Departures: BCE is summed over classes, not averaged, so that the common `lr` suits it; clients are told when a task
ends, with no entropy test; updates are weighted by size; and the memory is always filled, where the paper keeps
⌊memory/classes⌋ of each class. Herding never picks a sample twice. A prototype is chosen on features as they are, not
at unit length. The proxy solves for vectors in closed form, rebuilds images in batches from the mean
image, keeps only the last iterate of each, and starts afresh in each stage, where the authors' code keeps the best
score. `proxy_clients` is our addition. Where task orders differ, the proxy picks one teacher for all clients, by all of
a stage's prototypes.
"""

from torch import Tensor

from fedley.methods.shared.losses import gradient_sizes, relative_to_group, sigmoid_loss
from fedley.methods.shared.once import cached_in_fit
from fedley.methods.shared.proxy import ProxyServerPart
from fedley.methods.shared.teachers import hard_targets, taught_targets
from fedley.parts.client import Client
from fedley.training.network import Outputs
from fedley.training.samples import Batch, Origin


def glfc_weights(logits: Tensor, labels: Tensor, replayed: Tensor) -> Tensor:
    return relative_to_group(gradient_sizes(logits, labels), replayed)


def glfc_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, taught: Tensor | None) -> Tensor:
    compensated = sigmoid_loss(logits, hard_targets(labels, logits.shape[1]), weights)
    return compensated if taught is None else (compensated + sigmoid_loss(logits, taught)) / 2


class GLFC(ProxyServerPart):
    """Replays exemplars, balances old and new gradients, and distils a teacher."""

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        targets, weights = cached_in_fit(client, self._targets), None
        if self.kept(client.state):
            weights = glfc_weights(outputs.logits, batch.labels, batch.origins == Origin.REPLAYED)
        return glfc_loss(outputs.logits, batch.labels, weights, None if targets is None else targets[batch.positions])

    def _targets(self, client: Client) -> Tensor | None:
        return taught_targets(client)
