"""Checks a run against fp32, cures what 16 bits break, and explains the faults that are left."""
