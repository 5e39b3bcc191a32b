"""A reference, not a federated method: what the same model reaches with all the clients' data in one place.

A round is `epochs` passes over all of it, whatever `participation` is. Nothing travels, so nothing is lost or late.

Rogue clients are ignored, but the wrong labels of noisy ones stay wrong.
"""

from fedley.parts.part import Part


class Central(Part):
    """Trains on all clients' data in one place, as a reference."""

    pools = True

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "Every client's raw data is in one place, so this is a reference and not federated."}
