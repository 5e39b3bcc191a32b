"""The two components of a written app. Flower carries their bytes, and brings TLS and node authentication."""

import time
from collections.abc import Collection, Iterator
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedley.core.display import Display
from fedley.core.errors import FedleyError
from fedley.deploy.options import ServerOptions
from fedley.records.run import REPORT

_KEY = "fedley"
_POLL_SECONDS = 1


def server_app(config: Path) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        # Not at the top, since every site's process imports this file too.
        from fedley.deploy.server import serve

        display = Display()
        try:
            run = serve(config, ServerOptions.read(context.run_config), _GridLink(grid), display)
        except FedleyError as error:
            # Flower prints the traceback, which would bury the message.
            raise error.with_traceback(None) from None
        display.say(f"Report: {run.folder / REPORT}")

    return app


def client_app(config: Path) -> ClientApp:
    app = ClientApp()

    @app.query()
    def query(message: Message, context: Context) -> Message:
        from fedley.deploy.site import answer

        return Message(_content(answer(_payload(message), config, context.node_config)), reply_to=message)

    return app


class _GridLink:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def send(self, node: int, payload: bytes, lifetime: float) -> str:
        """A message that the SuperLink does not take has an empty ticket, and times out."""
        tickets = self._grid.push_messages([Message(_content(payload), node, "query", ttl=lifetime)])
        return next(iter(tickets), None) or ""

    def collect(self, tickets: Collection[str]) -> Iterator[tuple[str, bytes | str]]:
        asked = [*filter(None, tickets)]
        for reply in self._grid.pull_messages(asked) if asked else ():
            # The SuperLink answers for a node that is gone, so the sender says nothing.
            ticket = reply.metadata.reply_to_message_id
            yield ticket, reply.error.reason or f"error {reply.error.code}" if reply.has_error() else _payload(reply)

    def pause(self) -> None:
        time.sleep(_POLL_SECONDS)

    def now(self) -> float:
        return time.monotonic()


def _content(payload: bytes) -> RecordDict:
    """As an array, because Flower sends those in chunks, and so at any size."""
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(payload),), "safetensors", payload)})})


def _payload(message: Message) -> bytes:
    array = message.content.array_records.get(_KEY, ArrayRecord()).get(_KEY)
    return b"" if array is None else array.data
