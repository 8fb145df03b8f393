"""`python -m shmem.info`: what will happen on this machine, and why."""
