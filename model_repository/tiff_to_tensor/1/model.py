from unspool.serving.models.tiff import TiffToTensor as TritonPythonModel

__all__ = ["TritonPythonModel"]
