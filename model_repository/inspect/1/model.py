from unspool.serving.models.inspect import Inspect as TritonPythonModel

__all__ = ["TritonPythonModel"]
