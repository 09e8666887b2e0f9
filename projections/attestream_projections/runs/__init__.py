"""The fold of run chains that the lineage and traces projections share, so that they always agree."""
