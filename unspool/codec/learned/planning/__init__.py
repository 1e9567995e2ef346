"""Which tiles a batch needs, and where its images lie while they are synthesized."""
