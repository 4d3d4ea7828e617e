"""Twins, trimming, copies and voided rows."""

import pytest
from byte_engine import Engine, ids

import kvcore
from kvcore.engine import InstantMover


def test_a_repeated_prompt_decodes_in_three_blocks():
    engine = Engine(3)
    engine.serve(ids(8))
    seq = engine.running(ids(8), sampled=8)
    assert engine.counts() == (1, 0, 2)
    for token in range(9, 13):
        engine.compute(seq, sampled=token)
    assert seq.computed == 12


def test_a_twin_takes_the_place_of_the_block_that_loses_its_holder():
    engine = Engine()
    first, twin = engine.admit(ids(8)), engine.admit(ids(12))
    engine.compute(first)
    engine.compute(twin)
    assert engine.counts() == (3, 0, 5)
    engine.manager.release(first)
    assert engine.counts() == (5, 0, 3)
    assert engine.admit(ids(13)).block_table.tolist() == twin.block_table.tolist()


def test_eviction_takes_the_shortfall_from_the_oldest_tail():
    engine = Engine()
    engine.serve(ids(16))
    engine.serve(ids(12, 100))
    engine.manager.lookup(ids(17))  # which is no use of it
    engine.serve(ids(12, 200))
    assert engine.manager.stats().evicted_blocks == 2
    assert [engine.manager.lookup(ids(17, at)).tokens for at in (0, 100, 200)] == [8, 12, 12]


def test_victims_lose_only_what_is_missing_in_the_order_given():
    engine = Engine()
    spared, second, first = (engine.running(ids(n, 100 * n)) for n in (8, 12, 7))
    engine.compute(engine.admit(ids(16)), victims=[first, second, spared])
    assert [seq.computed for seq in (first, second, spared)] == [0, 8, 8]
    assert [len(seq) for seq in (first, second, spared)] == [7, 12, 8]


def test_victims_are_not_trimmed_in_vain_or_in_an_open_step():
    engine = Engine()
    busy, idle = engine.running(ids(19), sampled=1), engine.running(ids(8, 100))
    step, seq = engine.manager.step(), engine.admit(ids(20, 200))
    step.add(busy, 1)
    before = engine.manager.stats()
    assert engine.manager.step().add(seq, 20, victims=[busy, idle]) == 2
    assert engine.manager.stats() == before
    assert (busy.computed, idle.computed) == (19, 8)


def test_forks_that_share_everything_can_still_be_trimmed_to_nothing():
    engine = Engine()
    seq = engine.running(ids(30))
    fork = engine.fork(seq)
    assert engine.manager.reclaim(8, [seq]) == 0
    assert seq.computed == 30
    assert engine.manager.reclaim(3, [seq, fork]) == 3
    assert (seq.computed, fork.computed) == (20, 20)
    assert engine.manager.reclaim(99, [seq, fork]) == 5


def test_a_victim_lets_go_of_a_shared_block_to_uncover_its_own():
    engine = Engine()
    keeper, victim = engine.admit(ids(4)), engine.admit(ids(8))
    engine.compute(keeper)
    engine.compute(victim)  # a twin of the first block, then a second
    reader = engine.admit(ids(9))  # the keeper's first block and the victim's second
    assert engine.manager.reclaim(1, [victim]) == 1
    assert victim.computed == 0
    engine.verify(reader)


def test_a_victim_lets_go_of_a_shared_block_to_spare_a_copy():
    engine = Engine(2)
    seq = engine.running(ids(6), sampled=6)
    fork = engine.fork(seq)
    assert len(engine.compute(seq, victims=[fork]).copies) == 0
    assert fork.computed == 4


def test_a_trimmed_tail_comes_back_from_the_cache():
    engine = Engine()
    seq = engine.running(ids(14))
    assert engine.manager.reclaim(3, [seq]) == 3
    assert (seq.computed, engine.manager.resume(seq), seq.computed) == (4, 8, 12)
    engine.verify(seq)


def test_the_last_fork_in_a_step_writes_in_place():
    engine = Engine()
    seq = engine.running(ids(6))
    forks, step = [seq, engine.fork(seq), engine.fork(seq)], engine.manager.step()
    for token, fork in enumerate(forks):
        fork.append([token])
        step.add(fork, 1)
    assert engine.forward(step).copies.tolist() == [[1, 2], [1, 3]]
    step.commit()
    for fork in forks:
        engine.verify(fork)
    assert engine.counts() == (4, 0, 4)


@pytest.mark.parametrize(("blocks", "copies", "still_cached"), [(3, 1, 8), (2, 0, 4)])
def test_a_cached_block_is_copied_or_without_room_leaves_the_index(blocks, copies, still_cached):
    engine = Engine(blocks)
    seq = engine.running(ids(8))
    seq.truncate(6)
    seq.append([50])
    assert len(engine.compute(seq).copies) == copies
    assert engine.manager.lookup(ids(9)).tokens == still_cached


def test_an_aborted_copy_loses_the_head_of_its_block():
    engine = Engine()
    seq, step = engine.running(ids(6), sampled=6), engine.manager.step()
    fork = engine.fork(seq)
    step.add(fork, 1)
    step.abort()
    assert (fork.computed, seq.computed) == (4, 6)
    engine.compute(fork)


def test_overlapped_rows_need_no_copy_and_commit_in_order():
    engine = Engine()
    seq, first, second = engine.admit(ids(5)), engine.manager.step(), engine.manager.step()
    first.add(seq, 5)
    second.add(seq, 1)
    assert (len(second.tables().copies), second.tables().input_ids.tolist()) == (0, [-1])
    with pytest.raises(kvcore.StateError, match="earlier step"):
        second.commit([6])
    engine.forward(first)
    first.commit([5])
    assert engine.forward(second).input_ids.tolist() == [5]
    second.commit([6])
    assert (seq.tokens.tolist(), seq.computed) == (ids(7), 6)
    engine.verify(seq)


def test_append_voids_a_row_that_samples_but_not_a_chunk_before_it():
    engine = Engine()
    seq, chunk, last = engine.admit(ids(10)), engine.manager.step(), engine.manager.step()
    chunk.add(seq, 6)
    last.add(seq, 6)
    engine.forward(chunk)
    engine.forward(last, drafts=[70, 71])
    seq.append([10, 11, 12])
    assert (seq.scheduled, seq.pending, engine.counts()[2]) == (6, 7, 3)
    chunk.commit()
    last.commit([[70, 71, 72]])
    assert (seq.tokens.tolist(), seq.computed) == (ids(13), 6)
    engine.compute(seq)


def test_a_released_sequences_blocks_stay_held_until_its_step_ends():
    engine = Engine()
    seq, step = engine.admit(ids(9)), engine.manager.step()
    step.add(seq, 9)
    engine.manager.release(seq)
    assert engine.counts() == (5, 0, 3)
    assert step.tables().input_ids.tolist() == ids(9)
    step.commit([1])
    assert engine.counts() == (8, 0, 0)


def test_a_reservation_outlasts_rejected_drafts_and_aborts():
    engine = Engine()
    seq, step = engine.running(ids(3), sampled=3), engine.manager.step()
    assert engine.manager.reserve(seq, 32) == 0
    step.add(seq, 6)
    step.commit([4])
    step.add(seq, 6)
    step.abort()
    assert engine.counts() == (0, 0, 8)


def test_store_false_hits_but_leaves_nothing_and_nor_do_its_forks():
    engine = Engine()
    engine.serve(ids(4))
    fork = engine.fork(engine.admit(ids(12), store=False))
    assert fork.computed == 4
    engine.compute(fork)
    assert engine.manager.lookup(ids(13)).tokens == 4


def test_max_hit_caps_admit_and_resume():
    engine = Engine()
    engine.serve(ids(13))
    seq = engine.admit(ids(13), max_hit=7)
    assert (seq.computed, engine.manager.resume(seq)) == (4, 0)


def test_max_hit_does_not_keep_a_victim_from_its_own_kv():
    manager = kvcore.BlockManager(16, 4, tiers=[kvcore.Tier("host", 64)])
    step, mover, seq = manager.step(), InstantMover(manager), manager.admit(ids(50), max_hit=0)
    step.add(seq, 50)
    step.commit([7])
    manager.reclaim(16, [seq])
    mover.advance()
    assert (seq.computed, manager.load(seq)) == (0, 0)
    mover.advance()
    assert seq.computed >= 48


def test_a_prune_that_keeps_everything_ends_the_reservation():
    engine = Engine(8)
    seq = engine.running(ids(8))
    assert engine.manager.reserve(seq, 24) == 0 and engine.manager.available == 2
    engine.manager.prune(seq, range(seq.computed))
    assert engine.manager.available == 6
    engine.manager.check()


def test_the_null_block_is_never_handed_out():
    engine = Engine(3, null_block=True)
    assert sorted(engine.running(ids(8)).block_table) == [1, 2]
    assert engine.manager.capacity == sum(engine.counts()) == 2


def test_a_long_answer_is_kept_in_few_runs_and_hits_whole():
    engine = Engine(700, 1)
    twins, step = [engine.admit([1]), engine.admit([1])], engine.manager.step()
    for token in range(300):
        step.add(twins, 1)
        engine.forward(step)
        step.commit([token, token])
    for seq in twins:
        engine.manager.release(seq)
    assert engine.manager.stats().runs <= 10
    assert engine.serve([1, *range(300)]) == 300
