"""Reading and writing the fields of version 2, most of which are varints."""


def varints(*numbers: int) -> bytes:
    """Seven bits a byte, the lowest first. The top bit says that more follow."""
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


class Fields:
    """Reads fields in turn, and raises ValueError for one that overruns the data."""

    def __init__(self, data: bytes | memoryview, position: int = 0) -> None:
        self._data, self.position = memoryview(data), position

    @property
    def left(self) -> int:
        return len(self._data) - self.position

    def take(self, count: int) -> memoryview:
        if count > self.left:
            raise ValueError("a field or chunk that overruns its place")
        self.position += count
        return self._data[self.position - count : self.position]

    def varint(self) -> int:
        number = 0
        for shift, byte in enumerate(self._data[self.position : self.position + 5]):
            number |= (byte & 127) << 7 * shift
            if byte < 128:
                self.position += shift + 1
                return number
        raise ValueError("a number that does not end")
