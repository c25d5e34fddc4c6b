"""Tools that work on whole runs or on a cell's source."""
