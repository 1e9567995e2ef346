from unspool.serving.models.reconstruct import Encode as TritonPythonModel

__all__ = ["TritonPythonModel"]
