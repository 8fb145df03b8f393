"""One rank of a very large job, run through the real library against a stub of MPI. `shmem.bench scale` starts it."""
