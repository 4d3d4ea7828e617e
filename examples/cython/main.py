"""Two threads decode on one manager at the same time. Python admits, and reads the results."""

from concurrent.futures import ThreadPoolExecutor

from decoding import decode

import kvcore

manager = kvcore.BlockManager(num_blocks=4096, block_size=16)


def serve(first: int) -> int:
    seqs = [manager.admit([first + i]) for i in range(16)]
    steps: int = decode(manager, manager.step(), seqs, 1000)
    for i, seq in enumerate(seqs):
        assert seq.tokens.tolist() == list(range(first + i, first + i + 1001))
        manager.release(seq)
    return steps * len(seqs)


with ThreadPoolExecutor() as threads:
    print(sum(threads.map(serve, [0, 5000])), "tokens decoded without the GIL")
