"""A slow decoder written from docs/format-exact.md alone. It shares no code with Unspool."""

import io
import itertools
import struct
import zlib
from types import SimpleNamespace

import numpy as np

from tests.codec.specification_container import read, squares, varint

NEIGHBOURS = ["W", "N", "NW", "NE", "WW", "NN", "NWW", "NEE", "NNW", "NNE", "NNWW", "NNEE"]


def slots_of(roots):
    """Each slot's token, frequency and number."""
    roots = roots + [0] * (64 - len(roots))
    total = sum(root**2 for root in roots)
    frequencies = [root and max(1, (4096 * root**2 + total // 2) // total) for root in roots]
    frequencies[roots.index(max(roots))] += 4096 - sum(frequencies)
    slots, left = [(token, frequencies[token], number) for token in range(64) for number in range(64)], frequencies[:]
    under, over = [token for token in range(64) if left[token] < 64], [token for token in range(64) if left[token] > 64]
    while over:
        taker, giver = under.pop(), over[-1]
        left[giver] -= 64 - left[taker]
        for number, slot in enumerate(range(64 * taker + left[taker], 64 * taker + 64), left[giver]):
            slots[slot] = giver, frequencies[giver], number
        if left[giver] <= 64:
            over.pop()
        if left[giver] < 64:
            under.append(giver)
    return slots


def read_model(stored, bands):
    file = io.BytesIO(zlib.decompress(stored, -15))

    def take(count):
        return [-(number + 1) // 2 if number % 2 else number // 2 for number in (varint(file) for _ in range(count))]

    models = [SimpleNamespace() for _ in range(bands)]
    for model in models:
        count, first, stride = take(3)
        model.levels = list(itertools.accumulate([stride] * (count - 1) if stride else take(count - 1), initial=first))
        model.seed, model.seed_error, model.calm, model.busy, model.stepped, *model.s = take(14)
        model.w = [take(16) for _ in range(11)]
        [tables], choices = take(1), list(itertools.accumulate(take(149)))
        slots = [slots_of(list(itertools.accumulate(take(*take(1))))) for _ in range(tables)]
        model.tables = [slots[choice] for choice in choices]
    assert not file.read()
    return models


def wrap(number):
    return (number + 2**31) % 2**32 - 2**31


def predict(model, known, columns, y, x, newer, older):
    def at(y, x):
        if y < 0:
            return at(0, x - 3)
        if x < 0:
            return at(y - 1, 0) if y else (model.seed, model.seed_error, model.seed_error)
        return known[y, min(x, columns - 1)]

    places = {name: at(y - name.count("N"), x - name.count("W") + name.count("E")) for name in NEIGHBOURS}
    r, e, m = (SimpleNamespace(**{name: place[part] for name, place in places.items()}) for part in range(3))
    across = abs(r.W - r.WW) + abs(r.N - r.NW) + abs(r.N - r.NE)
    down = abs(r.W - r.NW) + abs(r.N - r.NN) + abs(r.NE - r.NNE)
    activity = across + down
    kind = 3 * ((activity > model.calm) + (activity > model.busy)) + (across > 2 * down) + 2 * (down > 2 * across)
    ranks = list(vars(r).values())
    features = [rank - r.W for rank in (*ranks[1:], min(ranks[:4]), max(ranks[:4]))] + [newer, older, 1]
    total = 1024 * r.W + sum(map(int.__mul__, model.w[9 + y if y < 2 else kind], features))
    if model.stepped:
        total = 1024 * sorted([r.W, r.N, r.W + r.N - r.NW])[1]
    guess = min(max(wrap(total) >> 4, 0), 64 * (len(model.levels) - 1))
    whole, around = (guess + 32) >> 6, (m.W + m.NEE) >> 1
    fraction = guess - 64 * whole
    features = [e.W, e.N, e.NW + e.NE, e.WW + e.NWW + e.NEE, around, activity, whole, abs(newer), 1]
    expected = min(max(wrap(sum(map(int.__mul__, model.s, features))) >> 7, 4), 2**21 - 1)
    octave = expected.bit_length() - 3
    grade = 4 * octave + (expected >> octave) - 4
    context = 1 + 4 * grade + min(abs(fraction) >> 3, 3) if grade < 24 else 73 + grade
    flipped = grade < 24 and fraction < 0
    if model.stepped:
        context = 1 + 8 * min(octave, 17) + (r.W == r.NW) + 2 * (r.N == r.NW) + 4 * (r.N == r.NE)
        flipped = sum(ranks[:4]) < 4 * whole
    table = model.tables[context if activity or newer else 0]
    return SimpleNamespace(guess=guess, whole=whole, around=around, table=table, flipped=flipped)


def decode_stream(data, models, rows, columns):
    lanes, pitch = min(rows, 32), max(columns + 4, 96)
    states = list(struct.unpack_from(f"<{lanes}I", data))
    words = iter(np.frombuffer(data, "<u2", offset=4 * lanes).tolist())

    def refilled(state):
        return state << 16 | next(words) if state < 2**16 else state

    def step(place):
        return place[0] // 32 * pitch + 3 * (place[0] % 32) + place[1]

    order = sorted(np.ndindex(rows, columns), key=lambda place: (step(place), place[0] % 32))
    samples, carries = np.empty((rows, columns, len(models)), int), {}
    for band, model in enumerate(models):
        known = {}
        for _, places in itertools.groupby(order, step):
            tokens = []
            for y, x in places:
                found = predict(model, known, columns, y, x, *(carries.get((y, x, band - back), 0) for back in (1, 2)))
                token, frequency, number = found.table[states[y % 32] % 4096]
                states[y % 32] = refilled(frequency * (states[y % 32] >> 12) + number)
                tokens.append((y, x, found, token))
            for y, x, found, folded in tokens:
                if folded >= 16:
                    bits = (folded >> 2) - 2
                    folded = (4 + folded % 4) * 2**bits + states[y % 32] % 2**bits
                    states[y % 32] = refilled(states[y % 32] >> bits)
                residual = -(folded + 1) // 2 if folded % 2 else folded // 2
                rank = (found.whole - (-residual if found.flipped else residual)) % 65536
                error = abs(64 * rank - found.guess)
                known[y, x] = rank, error, found.around + ((error - found.around) >> 3)
                carries[y, x, band] = min(max((64 * rank - found.guess) >> 4, -32767), 32767)
                samples[y, x, band] = model.levels[rank]
    assert set(states) == {2**16} and next(words, None) is None
    return samples


def decode(data):
    head = read(data)
    image = np.empty((head.pages, head.height, head.width, head.bands), head.dtype)
    for number, page in enumerate(image):
        stored, *tiles = head.tiles[number * (1 + squares(head)) :][: 1 + squares(head)]
        models = stored and read_model(stored, head.bands)
        corners = itertools.product(range(0, head.height, head.tile), range(0, head.width, head.tile))
        for (top, left), tile in zip(corners, tiles, strict=True):
            part = page[top : top + head.tile, left : left + head.tile]
            if len(tile) == part.nbytes:
                part[:] = np.frombuffer(tile, head.dtype).reshape(part.shape)
            else:
                part[:] = decode_stream(tile, models, *part.shape[:2])
    return image.reshape(head.shape)
