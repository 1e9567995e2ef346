from unspool.serving.models.codec import Decompress as TritonPythonModel

__all__ = ["TritonPythonModel"]
