"""A run across real sites. `apps` alone imports Flower: all else speaks in bytes, through `link.Link`."""
