"""In a process of its own, and apart from the tests that run under sanitizers."""

import subprocess
import sys

OUT_OF_MEMORY = """
import resource, numpy as np, kvcore

manager, tokens = kvcore.BlockManager(2**22), np.ones(2**25, np.int32)
step, seq = manager.step(), manager.admit(range(40))
own = manager.admit([7])
manager.allocate(own, 1)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**26, resource.RLIM_INFINITY))
publish = lambda: manager.publish(own, 1, sampled=tokens)
for call in lambda: manager.admit(tokens), lambda: seq.append(tokens), publish:
    try:
        call()
    except MemoryError:
        print("refused")
step.add(seq, seq.pending)
step.commit()
manager.check()
print(manager.lookup(range(40)).tokens, manager.stats().sequences, own.computed)
"""


def test_running_out_of_memory_is_a_memory_error_and_leaves_the_manager_usable(tmp_path):
    run = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, cwd=tmp_path)
    assert run.stdout.split() == [b"refused"] * 3 + [b"32", b"2", b"0"], run.stderr
