from unspool.serving.models.video import VideoFrames as TritonPythonModel

__all__ = ["TritonPythonModel"]
