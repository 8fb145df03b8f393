"""Local transforms on the host: native vector code across lines, and SciPy for very long ones."""
