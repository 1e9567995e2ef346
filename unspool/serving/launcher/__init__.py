"""Building model repositories, and starting and watching Triton."""
