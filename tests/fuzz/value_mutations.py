"""Changes one value in decoded JSON or msgpack. Changed bytes seldom get past those decoders."""

import copy

NUMBERS = [0, 1, -1, 2, 3, 4, 8, 16, 100, 512, 4096, 0.5, 1e300, float("nan"), float("inf")]
NUMBERS += [2**bits + step for bits in (24, 31, 32, 53, 63, 64) for step in (-1, 0)]
OTHERS = [None, True, False, "", "\0", "\ud800", "é", [], {}, [[]]]


def places(parent):
    for key in range(len(parent)) if isinstance(parent, list) else parent:
        yield parent, key
        if isinstance(parent[key], list | dict):
            yield from places(parent[key])


def mutated(value, rng, words):
    root = [value]
    everywhere = list(places(root))
    parent, key = rng.choice(everywhere[1:] or everywhere)
    donor, name = rng.choice(everywhere)
    old, other = parent[key], copy.deepcopy(donor[name])
    word = rng.choice(words).decode("latin-1")
    way = rng.randrange(8)
    if way == 0 and parent is not root:
        del parent[key]
    elif way == 1 and isinstance(parent, list):
        parent.insert(key, rng.choice([other, old]))
    elif way == 1:
        parent[rng.choice([str(name), word])] = other
    elif way < 5 and type(old) is int:
        parent[key] = old + rng.choice([-4, -1, 1, 4])
    else:
        parent[key] = rng.choice([other, word, rng.choice(NUMBERS), rng.choice(OTHERS), [old]])
    return root[0]
