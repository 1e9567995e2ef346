"""From pixels to latents."""
