"""Sync, broadcast, allgather and the reductions."""
