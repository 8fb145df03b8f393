"""What transforms a block: SciPy, the vendor's library, or generated kernels."""
