"""Parts that watch a run and change nothing: time, memory, dtypes, ops and whether the model learns."""
