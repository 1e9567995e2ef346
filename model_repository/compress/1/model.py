from unspool.serving.models.codec import Compress as TritonPythonModel

__all__ = ["TritonPythonModel"]
