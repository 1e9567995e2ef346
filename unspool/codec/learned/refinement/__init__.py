"""Searching for the latents that code one image best, which is what `effort` buys."""
