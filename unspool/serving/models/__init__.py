"""The handlers as Triton's Python models.

Each `model.py` of a repository imports one class from here. Repositories that are already built do so too, so those
classes keep their names and modules, and must work with the configs of every release.
"""
