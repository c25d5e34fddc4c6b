"""Observers of a run. They change no result."""
