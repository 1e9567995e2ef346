"""The `video_frames` model."""

from unspool.serving.handlers import video
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model


class VideoFrames(Model):
    waits_for_request = True

    def load(self) -> Handler:
        return video.VideoFrames(self.device, self.use_device)
