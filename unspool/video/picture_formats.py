"""The sizes and sample formats that VP8, VP9 and AV1 packets declare. A container records only the first.

NVDEC does not report every change: it crops a VP9 picture that outgrows its surfaces.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

HEADER_BYTES = 12  # of a frame: enough to reach its size
VP9_RGB = 7
AV1_SEQUENCE_HEADER, AV1_FRAME_HEADERS = 1, (3, 6)
AV1_KEY_FRAME, AV1_SWITCH_FRAME = 0, 3
AV1_EACH_FRAME_CHOOSES = 2


def declared_formats(codec: str, packet: bytes) -> set[Hashable]:
    """Values to compare between packets. Empty for a packet that only takes after earlier ones."""
    if codec == "vp8":
        return set() if packet[0] & 1 else {packet[6:10]}  # Only keyframes have a size.
    if codec == "vp9":
        return {fact for frame in _vp9_frames(packet) for fact in _vp9_facts(_Bits(frame[:HEADER_BYTES]))}
    if codec == "av1":
        return {payload for kind, payload in _av1_units(packet) if kind == AV1_SEQUENCE_HEADER}
    return set()


def keeps_format(codec: str, packet: bytes, first: frozenset[Hashable]) -> bool:
    """Whether a packet's pictures are sure to have the formats that the clip's `first` keyframe declared."""
    if not declared_formats(codec, packet) <= first:
        return False
    if codec != "av1":
        return True
    header = next(iter(first), None)
    sequence = _av1_sequence(header) if isinstance(header, bytes) else None
    frames = (_Bits(payload[:HEADER_BYTES]) for kind, payload in _av1_units(packet) if kind in AV1_FRAME_HEADERS)
    return sequence is not None and not any(_av1_overrides_size(frame, sequence) for frame in frames)


class _Bits:
    """Reads zeros past the end."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        shifted = self._value >> self._left if self._left >= 0 else self._value << -self._left
        return shifted & ((1 << count) - 1)


def _vp9_frames(packet: bytes) -> Iterator[bytes]:
    """The frames of a superframe, whose index is at its end, or else the packet."""
    marker = packet[-1]
    count, width = (marker & 7) + 1, (marker >> 3 & 3) + 1
    index = packet[-2 - count * width : -1]
    if marker & 0xE0 != 0xC0 or index[:1] != packet[-1:]:
        yield packet
        return
    start = 0
    for place in range(1, len(index), width):
        size = int.from_bytes(index[place : place + width], "little")
        yield packet[start : start + size]
        start += size


def _vp9_facts(bits: _Bits) -> Iterator[Hashable]:
    """Follows uncompressed_header() in the VP9 specification, as far as the frame's size."""
    bits.take(2)  # frame_marker
    profile = bits.take(1) | bits.take(1) << 1
    bits.take(profile == 3)
    if bits.take(1):  # show_existing_frame
        return
    is_key, shown, resilient = not bits.take(1), bits.take(1), bits.take(1)
    intra_only = not is_key and not shown and bits.take(1)
    bits.take(0 if is_key or resilient else 2)  # reset_frame_context
    if is_key or intra_only:
        bits.take(24)  # the sync code
        if is_key or profile:
            yield "samples", *_vp9_colours(bits, profile)
        bits.take(0 if is_key else 8)  # refresh_frame_flags
    else:
        bits.take(8 + 3 * 4)  # refresh_frame_flags, and three references
        if bits.take(3):  # It has the size of one of them.
            return
    yield "size", bits.take(16) + 1, bits.take(16) + 1


def _vp9_colours(bits: _Bits, profile: int) -> tuple[int, ...]:
    depth, space = bits.take(profile >= 2), bits.take(3)
    range_and_subsampling = bits.take(profile & 1 if space == VP9_RGB else 1 + 3 * (profile & 1))
    return profile, depth, space, range_and_subsampling


def _av1_units(packet: bytes) -> Iterator[tuple[int, bytes]]:
    """The type and payload of each open bitstream unit."""
    offset = 0
    while offset < len(packet):
        header = packet[offset]
        offset += 2 if header & 4 else 1  # obu_extension_flag
        size = len(packet)
        if header & 2:  # obu_has_size_field
            size = 0
            for place, byte in enumerate(packet[offset : offset + 8]):
                size, offset = size | (byte & 0x7F) << 7 * place, offset + 1
                if byte < 0x80:
                    break
        yield header >> 3 & 0xF, packet[offset : offset + size]
        offset += size


class _Av1Sequence(NamedTuple):
    """What decides the length of a frame header's first fields."""

    screen_content: int
    integer_motion: int
    frame_id_bits: int


@functools.lru_cache(maxsize=64)
def _av1_sequence(header: bytes) -> _Av1Sequence | None:
    """Follows sequence_header_obu() in the AV1 specification. None for a still picture or a decoder model."""
    bits = _Bits(header)
    if bits.take(5) & 1:  # reduced_still_picture_header
        return None
    if bits.take(1):  # timing_info_present_flag
        if bits.take(65) & 1:  # equal_picture_interval, and then its length as an Exp-Golomb code
            bits.take(next((zeros for zeros in range(32) if bits.take(1)), 0))
        if bits.take(1):  # decoder_model_info_present_flag
            return None
    has_delays = bits.take(1)
    for _ in range(bits.take(5) + 1):  # operating points
        level = bits.take(17) & 31
        bits.take(level > 7)
        bits.take(4 * bits.take(has_delays))
    bits.take(bits.take(4) + bits.take(4) + 2)  # the largest width and height
    frame_id_bits = bits.take(4) + bits.take(3) + 3 if bits.take(1) else 0
    bits.take(2 * (bits.take(8) & 1))  # coding tools, two of which need enable_order_hint
    screen_content = AV1_EACH_FRAME_CHOOSES if bits.take(1) else bits.take(1)
    integer_motion = AV1_EACH_FRAME_CHOOSES if not screen_content or bits.take(1) else bits.take(1)
    return _Av1Sequence(screen_content, integer_motion, frame_id_bits)


def _av1_overrides_size(bits: _Bits, sequence: _Av1Sequence) -> bool:
    """Follows uncompressed_header() as far as frame_size_override_flag."""
    if bits.take(1):  # show_existing_frame
        return False
    kind, shown = bits.take(2), bits.take(1)
    if kind == AV1_SWITCH_FRAME:
        return True
    bits.take((not shown) + (kind != AV1_KEY_FRAME or not shown) + 1)  # showable, resilient, disable_cdf_update
    screen_content = bits.take(1) if sequence.screen_content == AV1_EACH_FRAME_CHOOSES else sequence.screen_content
    bits.take(bool(screen_content) and sequence.integer_motion == AV1_EACH_FRAME_CHOOSES)
    bits.take(sequence.frame_id_bits)
    return bool(bits.take(1))
