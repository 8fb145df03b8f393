"""Fused functions: from what a function did to stand-ins, by a graph and its turns, to the engine's program."""
