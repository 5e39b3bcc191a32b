"""What parts need of a run's model, inputs and settings. Each function refuses a run that lacks it."""

from torch import nn

from fedley.core.errors import Refused
from fedley.parts.context import Context
from fedley.parts.server import Server
from fedley.training.network import Network


def require_features(model: Network, method: str) -> None:
    if not model.spec.head.has_features:
        raise Refused(f"{method} needs the input of the model's last nn.Linear, and finds none. End it in one.")


def classifier(model: Network, method: str) -> nn.Linear:
    """The linear layer that turns features into logits."""
    name = model.spec.head.linear
    layer = None if name is None else model.module.get_submodule(name)
    if not isinstance(layer, nn.Linear) or layer.out_features != model.spec.outputs:
        raise Refused(
            f"{method} needs the model's features, but no nn.Linear layer gives its logits. End the model in one."
        )
    return layer


def require_values(context: Context, method: str, does: str, remedy: str) -> None:
    if context.takes != "values":
        inputs = "token ids" if context.takes == "tokens" else context.takes
        raise Refused(f"{method} {does}, which cannot be done with {inputs}. {remedy}.")


def require_proxy(server: Server, method: str) -> None:
    if not len(server.proxy):
        raise Refused(
            f"{method} needs proxy samples, but the server's reserve has none of the first stage's classes. Set "
            "reserve above 0, such as 0.01; a class needs 10 training samples to spare one."
        )
