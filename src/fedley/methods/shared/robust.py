"""What the robust aggregators share. All of them ignore the clients' sizes."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from fedley.parts.server import Reply, Server

#: Bounds what is copied of the updates, however many they are.
VALUES_AT_ONCE = 1 << 22


def deltas_of(replies: Sequence[Reply]) -> list[Tensor]:
    return [reply.delta for reply in replies if reply.delta is not None]


def blocks(deltas: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Views of a few coordinates of every update at a time."""
    # Whole vector registers, so that a coordinate's sum rounds alike wherever the blocks are cut.
    width = 64 * max(1, VALUES_AT_ONCE // len(deltas) // 64)
    for start in range(0, len(deltas[0]), width):
        yield [delta[start : start + width] for delta in deltas]


def tolerated(server: Server, wanted: int, possible: int) -> int:
    """The bad updates to tolerate. A round with too few updates tolerates fewer, and its record says so."""
    if possible < wanted:
        server.note("tolerated", max(0, possible))
    return max(0, min(wanted, possible))
