"""Chosen frames from any number of video clips."""

from unspool.video.batch import ClipInfo, describe_clip, read_frames
from unspool.video.pipeline import frame_source

__all__ = ["ClipInfo", "describe_clip", "frame_source", "read_frames"]
