"""Puts, gets, signals and atomics."""
