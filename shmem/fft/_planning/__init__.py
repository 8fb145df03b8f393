"""From a problem to the steps of a call, in passes over plain data."""
