from unspool.serving.models.reconstruct import Assemble as TritonPythonModel

__all__ = ["TritonPythonModel"]
