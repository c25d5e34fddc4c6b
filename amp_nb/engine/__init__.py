"""The parts that change how torch runs a cell."""
