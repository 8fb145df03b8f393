"""The wait loop, its clock, and the queues through which requests advance."""
