"""One run, grids of runs over seeds, and the papers' claims."""
