"""FFT kernels that are generated when a plan is made, from the templates in this folder."""
