"""Hostile bytes that are close enough to a real packet to get past the first check."""


def damaged(wire, random):
    wire = bytearray(wire)
    for _ in range(random.randint(1, 3)):
        at, how = random.randrange(len(wire) + 1), random.random()
        if how < 0.4:
            wire[at : at + 1] = random.randbytes(1)
        elif how < 0.75:
            wire[at : at + 1] = bytes([random.choice([0, 1, 2, 4, 5, 6, 7, 8, 32, 100, 252, 253, 254, 255])])
        elif how < 0.85:
            del wire[at : at + random.randint(1, 8)]
        elif how < 0.95:
            wire[at:at] = random.randbytes(random.randint(1, 8))
        else:
            del wire[at:]
    return bytes(wire)
