"""Transforms, translated into operations that run on whole batches."""
