"""A user's part that changes no result. It records where each client trains, and can hold a node up to be killed."""

import os
import time
from pathlib import Path

import fedley

#: The one folder that the test and the nodes both see. Fedley knows nothing of it.
BOARD = Path(os.environ["BOARD"])
TRAP_ROUND = 3


class Witness(fedley.Part):
    def prepare(self, client):
        if not (node := os.environ.get("NODE")):
            return
        sees = int(Path(os.environ["DRIVER_FILE"]).exists())
        with (BOARD / f"{node}.visits").open("a") as log:
            print(client.seed("run"), client.round, sees, file=log)
        # Or the node that starts first could do all of a small run.
        deadline = time.monotonic() + 120
        while len(list(BOARD.glob("*.visits"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        if node == "second" and client.round == TRAP_ROUND and (BOARD / "trap").exists():
            (BOARD / "caught").touch()
            time.sleep(600)


class Drawing(fedley.CachedGenerator):
    def draw(self, context, label, seed):
        import torch

        with (BOARD / "drawn").open("a") as log:
            print(seed, file=log)
        return torch.randint(256, (self.batch, *context.input_shape), dtype=torch.uint8)


class Faulty(fedley.Part):
    def prepare(self, client):
        raise KeyError("of my own")


class Fatal(fedley.Part):
    def prepare(self, client):
        os._exit(1)
