"""The parts that decide which dtype things are computed and stored in."""
