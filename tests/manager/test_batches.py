"""Corner cases of shared prompts, rows that shift, and lookahead slots."""

import pytest

import kvcore

GROUPS = [kvcore.Group(), kvcore.Group("window", window=3)]


def leading(manager, tokens, **options):
    seq, step = manager.admit(tokens, **options), manager.step()
    assert step.add(seq, seq.pending) == 0
    return seq, step


def test_equal_prompts_are_computed_and_kept_once_and_count_as_hits():
    manager = kvcore.BlockManager(40, 4)
    seqs, step = [manager.admit(range(33)) for _ in range(32)], manager.step()
    for seq in seqs:
        step.share(seq)
        assert step.add(seq, seq.pending) == 0
    assert (len(step.tables().input_ids), manager.lookup(range(33)).tokens) == (33 + 31, 0)
    step.commit([5] * 32)
    assert (manager.stats().held, manager.stats().hit_tokens) == (8 + 32, 31 * 32)
    assert manager.lookup(range(33)).tokens == 32


@pytest.mark.parametrize(
    ("leader", "follower", "tokens"),
    [
        ({}, {}, 12),
        ({"salt": "a"}, {"salt": "b"}, 0),
        ({"adapter": "a"}, {}, 0),
        ({"media": [(9, 11, "x")]}, {"media": [(9, 11, "y")]}, 8),
        ({"store": False}, {}, 0),
        ({}, {"store": False}, 12),
        ({}, {"max_hit": 7}, 4),
    ],
)
def test_a_share_takes_only_what_a_hit_would(leader, follower, tokens):
    manager = kvcore.BlockManager(16, 4)
    _, step = leading(manager, range(16), **leader)
    seq = manager.admit(range(16), **follower)
    assert step.share(seq) == tokens
    step.commit()
    assert seq.computed == tokens == manager.lookup(range(16), **follower).tokens


def test_an_abort_takes_back_the_rows_of_followers_and_of_their_followers():
    manager = kvcore.BlockManager(16, 4)
    _, step = leading(manager, range(5))
    second, third, later = manager.admit(range(9)), manager.admit(range(13)), manager.step()
    assert (step.share(second), later.add(second, 5)) == (4, 0)
    assert (later.share(third), later.add(third, 5)) == (8, 0)
    with pytest.raises(kvcore.StateError, match="earlier step"):
        later.commit([1, 1])
    step.abort()
    assert later.commit([1, 1]).tolist() == [0, 0]
    assert (third.pending, manager.stats().free) == (13, 16)


def test_a_commit_that_is_refused_leaves_a_lost_follower_as_it_was():
    manager = kvcore.BlockManager(16, 4)
    leader, step = leading(manager, range(9))
    follower, other = manager.admit(range(9)), manager.admit([7])
    step.share(follower)
    step.add([follower, other], 1)
    manager.release(leader)
    with pytest.raises(ValueError, match="at most 1"):
        step.commit([1, 1, [1, 1]])
    assert follower.scheduled == 9


def test_blocks_that_were_shared_across_a_reset_are_not_cached():
    manager = kvcore.BlockManager(16, 4)
    _, step = leading(manager, range(9))
    early = manager.admit(range(9))
    assert step.share(early) == 8
    manager.reset()
    assert step.share(manager.admit(range(9))) == 0
    step.commit()
    assert (early.computed, manager.lookup(range(9)).tokens) == (8, 0)


def test_a_shifted_row_publishes_the_blocks_of_the_accepted_tokens():
    manager = kvcore.BlockManager(32, 2, groups=GROUPS)
    seq, steps = manager.admit(range(7)), [manager.step(shift=True) for _ in range(3)]
    for step, count in zip(steps, [7 + 5, 1 + 5, 1], strict=True):
        assert step.add(seq, count) == 0
    assert steps[2].tables(group=1).seq_lens.tolist() == [19 - 4]  # from token 7's window on
    steps[0].commit([20])
    assert [step.tables().positions[0] for step in steps[1:]] == [7, 13]
    assert steps[1].commit([[21, 22]]).tolist() == [2]
    assert steps[2].commit([23]).tolist() == [1]
    assert manager.lookup([*range(7), 20, 21, 22, 23]).tokens == seq.computed == 10


def test_a_voided_row_still_lists_the_blocks_that_the_device_may_shift_it_to():
    manager = kvcore.BlockManager(32, 2, groups=GROUPS)
    seq, running, planned = manager.admit(range(7)), manager.step(), manager.step(shift=True)
    assert running.add(seq, 7 + 5) == planned.add(seq, 1) == 0
    table = planned.tables(group=1).block_table.tolist()
    manager.release(seq)
    assert planned.tables(group=1).block_table.tolist() == table


def test_a_row_shifts_only_if_its_own_step_says_so():
    manager = kvcore.BlockManager(16, 4)
    seq, running, planned = manager.admit(range(3)), manager.step(shift=True), manager.step()
    assert running.add(seq, 5) == planned.add(seq, 1) == 0
    running.commit([9])
    assert planned.commit([9]).tolist() == [0]


def test_lookahead_is_in_every_dense_table_and_in_no_other_array():
    manager = kvcore.BlockManager(32, 4, groups=GROUPS)
    seq, step = manager.admit(range(4)), manager.step(lookahead=5)
    assert step.add(seq, 4) == 0
    for group in 0, 1:
        dense = step.tables(group=group).block_table.tolist()
        paged = step.tables(group=group, form="flashinfer")
        assert len(dense[0]) == 3
        assert (paged.indices.tolist(), paged.last_page_len.tolist()) == (dense[0][:1], [4])
    step.commit([9])
    assert [len(table) for table in seq.block_tables] == [3, 1]
    assert step.add(seq, 1) == 0
    assert step.tables(group=1).slot_mapping.tolist() == [dense[0][1] * 4]


def test_a_reservation_does_not_keep_the_lookahead_of_a_voided_row():
    manager = kvcore.BlockManager(32, 4)
    parent, step = leading(manager, range(5))
    step.commit([5])
    seq, running, planned = manager.fork(parent), manager.step(lookahead=8), manager.step()
    assert running.add([parent, seq], 1) == manager.reserve(seq, 24) == planned.add(seq, 1) == 0
    assert len(planned.tables().copies) == 1
    seq.append([6])
    assert not set(seq.block_table[2:]) & set(running.tables().block_table[1])


def test_lookahead_needs_room():
    manager = kvcore.BlockManager(3, 4)
    first, step = manager.admit(range(4)), manager.step(lookahead=1)
    assert step.add([first, manager.admit([9] * 4)], 4) == 1
    with pytest.raises(kvcore.CapacityError, match="13 tokens"):
        step.add(manager.admit(range(12)), 12)


def test_bad_options_are_refused():
    manager = kvcore.BlockManager(8, 4, groups=[kvcore.Group("recurrent")])
    with pytest.raises(kvcore.StateError, match="recurrent"):
        manager.step(shift=True)
    with pytest.raises(ValueError, match="lookahead"):
        manager.step(lookahead=-1)
    with pytest.raises(TypeError, match="must be a Sequence"):
        manager.step().share([])


def test_the_common_prefix_holds_for_any_shift():
    manager = kvcore.BlockManager(16, 4)
    running, planned = manager.step(shift=True), manager.step(shift=True)
    seq = manager.admit(range(6))
    running.add(seq, 6 + 3)
    planned.add(seq, 4)
    assert planned.common_prefix() == 1
    running.commit([[7]])
    assert planned.tables().positions[0] == 6
