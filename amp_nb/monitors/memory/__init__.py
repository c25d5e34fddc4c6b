"""Where a run's memory goes, as measured, and one thing to try when it is short."""
