from unspool.serving.models.images import ImageToTensor as TritonPythonModel

__all__ = ["TritonPythonModel"]
