from unspool.serving.models.reconstruct import Validate as TritonPythonModel

__all__ = ["TritonPythonModel"]
