"""The few facts about a compressed frame that containers do not record."""

START_CODE = b"\x00\x00\x01"
NAL_CODECS = ("h264", "hevc")


def is_hidden(codec: str, data: memoryview) -> bool:
    """Whether a packet holds only a reference picture, which no player shows."""
    if codec == "vp8":
        return not data[0] & 0x10
    if codec == "vp9" and data[-1] & 0xE0 != 0xC0:  # A superframe ends in a shown frame.
        flags = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # Profile 3 has one more bit.
        return not flags & 0b1010  # show_existing_frame, show_frame
    return False


class NalSyntax:
    """The NAL units of an H.264 or HEVC stream, whether they have length prefixes (MP4) or start codes."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._is_h264 = codec == "h264"
        self._prefix_bytes = 0
        if len(extradata) < (7 if self._is_h264 else 23) or extradata.startswith((START_CODE, b"\0" + START_CODE)):
            self.parameter_sets = self.split(extradata)
            return
        self._prefix_bytes = (extradata[4 if self._is_h264 else 21] & 3) + 1
        self.parameter_sets = []
        offset, lists = (5, 2) if self._is_h264 else (23, extradata[22])
        for _ in range(lists):
            header = extradata[offset : offset + (1 if self._is_h264 else 3)]
            count = int.from_bytes(header[-2:]) & (0x1F if offset == 5 else 0xFF)
            offset += len(header)
            for _ in range(count):
                end = offset + 2 + int.from_bytes(extradata[offset : offset + 2])
                if unit := extradata[offset + 2 : end]:
                    self.parameter_sets.append(unit)
                offset = end

    def split(self, data: bytes) -> list[bytes]:
        if not self._prefix_bytes:
            return [unit for part in data.split(START_CODE)[1:] if (unit := part.rstrip(b"\0"))]
        units, offset = [], 0
        while (start := offset + self._prefix_bytes) < len(data):
            offset = start + int.from_bytes(data[offset:start])
            if start < offset <= len(data):
                units.append(data[start:offset])
        return units

    def is_well_formed(self, data: bytes, units: list[bytes]) -> bool:
        """Whether the lengths add up and no unit holds three zero bytes in a row, as an unfinished download does."""
        lengths_fit = not self._prefix_bytes or self._prefix_bytes * len(units) + sum(map(len, units)) == len(data)
        # For so short a pattern, rfind is three times as fast as `in`.
        return bool(units) and lengths_fit and all(unit.rfind(b"\0\0\0") < 0 for unit in units)

    def sequence_headers(self, units: list[bytes]) -> set[bytes]:
        return {unit.rstrip(b"\0") for unit in units if self._kind(unit) == (7 if self._is_h264 else 33)}

    def is_disposable(self, units: list[bytes]) -> bool:
        """Whether no other frame depends on this one. HEVC's headers do not always tell, so it never counts."""
        headers = {unit[0] for unit in units}
        return self._is_h264 and 1 in headers and headers <= {1, 6, 9}  # nal_ref_idc 0: slice, SEI, delimiter

    def is_whole_picture(self, units: list[bytes]) -> bool:
        """H.264 with gradual refresh marks predicted frames as keyframes, though they restore only part of it."""
        if not self._is_h264:
            return any(16 <= self._kind(unit) <= 21 for unit in units)
        all_intra = b"\x88"  # first_mb_in_slice 0, slice_type 7
        return self.is_idr(units) or any(self._kind(unit) == 1 and unit[1:2] == all_intra for unit in units)

    def is_idr(self, units: list[bytes]) -> bool:
        """For H.264: whether nothing after this frame refers to anything before it."""
        return any(self._kind(unit) == 5 for unit in units)

    def is_skipped_after_seek(self, units: list[bytes]) -> bool:
        """An HEVC frame that leads its keyframe and refers to the group before (RASL)."""
        return not self._is_h264 and any(self._kind(unit) in (8, 9) for unit in units)

    def is_b_frame(self, units: list[bytes]) -> bool:
        """For H.264: first_mb_in_slice is 0 and slice_type is 1 or 6."""
        starts = [unit[1] for unit in units if self._kind(unit) == 1 and len(unit) > 1]
        return any(start >> 4 == 0b1010 or start >> 2 == 0b100111 for start in starts)

    def headers_only(self, data: bytes) -> bytes:
        """An H.264 keyframe without most of its pixels: the same description, for a fraction of the decoding."""
        units = [unit[:96] if self._kind(unit) == 5 else unit for unit in self.split(data)]
        if self._prefix_bytes:
            return b"".join(len(unit).to_bytes(self._prefix_bytes) + unit for unit in units)
        return with_start_codes(units)

    def format_headers(self, data: bytes) -> tuple[list[bytes], int] | None:
        """All that an H.264 IDR frame says about its format, and nothing of its content. None for an unusual one."""
        units = self.split(data)
        start = next((unit for unit in units if self._kind(unit) == 5), b"")
        bits = int.from_bytes(start[1:5])
        if bits >> 23 != 0b1_0001000_1:  # first_mb_in_slice 0, slice_type 7, pic_parameter_set_id 0
            return None
        # frame_num is all zeros, so the place of the next 1 tells whether it is field_pic_flag.
        return [unit for unit in units if self._kind(unit) != 5], (bits & 0x7FFFFF).bit_length()

    def _kind(self, unit: bytes) -> int:
        return unit[0] & 0x1F if self._is_h264 else unit[0] >> 1 & 0x3F


def with_start_codes(units: list[bytes]) -> bytes:
    return (b"\0" + START_CODE).join([b"", *units])
