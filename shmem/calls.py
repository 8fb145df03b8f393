"""Calls that are in progress."""

from shmem._engine.request import Request

__all__ = ["Request"]
