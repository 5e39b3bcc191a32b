"""What parts that use the server's proxy share."""

from fedley.core.errors import Refused
from fedley.parts.server import Server


def require_proxy(server: Server, name: str) -> None:
    if not len(server.proxy):
        raise Refused(
            f"{name} needs proxy samples, but the server's reserve has none of the first stage's classes. Set "
            "reserve above 0, such as 0.01; a class needs 10 training samples to spare one."
        )
