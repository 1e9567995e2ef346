"""The Python models of the repository. Each `model.py` there imports one class from here."""
