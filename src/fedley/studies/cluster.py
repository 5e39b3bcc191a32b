"""Opening the cluster that the settings name. The local engine loads none of the code for it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from fedley.core.settings import Settings
from fedley.studies.display import Display

if TYPE_CHECKING:
    from fedley.engine.cluster.crew import Crew


@contextmanager
def open_cluster(settings: Settings, display: Display) -> Iterator["Crew"]:
    """Makes every refusal that concerns the cluster. No worker is hired yet."""
    from fedley.engine.cluster.connection import connected

    with connected(settings.address):
        from fedley.engine.cluster.crew import Crew

        with closing(Crew(settings, display.say, display.warn)) as crew:
            yield crew
