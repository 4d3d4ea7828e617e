import pickle

import numpy as np
import pytest

import kvcore
from kvcore import Segment

A, B = Segment([10, 11, 12, 13, 14, 15]), Segment([20, 21, 22, 23])
QUARTER = Segment(range(100, 132), positions=range(3, 32, 4), extractor="x")


def run(manager, seq, sources=None):
    step = manager.step()
    assert step.add(seq, seq.pending, sources=sources) == 0
    tables = step.tables()
    step.commit()
    return tables


def computed(manager, *segments, **options):
    seqs = [manager.admit(segment, **options) for segment in segments]
    for seq in seqs:
        run(manager, seq)
    return seqs


@pytest.fixture
def manager():
    return kvcore.BlockManager(16, 4, events=100)


def test_a_segment_is_padded_to_whole_blocks_and_hits_in_full(manager):
    seq = manager.admit(A)
    tables = run(manager, seq)
    assert tables.input_ids.tolist() == [10, 11, 12, 13, 14, 15, 15, 15]
    assert not tables.samples.any()
    manager.release(seq)
    assert manager.admit(A).computed == 8


def test_segments_and_prefixes_never_hit_each_other_and_give_no_events(manager):
    computed(manager, B)
    assert manager.lookup([*B.tokens, 0]).tokens == 0
    assert manager.events() == manager.snapshot()[1:] == []
    run(manager, manager.admit([*A.tokens, 15, 15, 0]))
    assert manager.lookup(A).tokens == 0


@pytest.mark.parametrize(
    ("other", "scope"),
    [
        (Segment([0, *QUARTER.tokens[1:]], positions=QUARTER.positions, extractor="x"), {}),
        (Segment([*QUARTER.tokens, 0], positions=QUARTER.positions, extractor="x"), {}),
        (Segment(QUARTER.tokens, positions=[*QUARTER.positions[:-1], 30], extractor="x"), {}),
        (Segment(QUARTER.tokens, positions=QUARTER.positions, extractor=b"x"), {}),
        (Segment(QUARTER.tokens[QUARTER.positions]), {}),
        (QUARTER, {"salt": "a"}),
        (QUARTER, {"adapter": "a"}),
    ],
)
def test_the_key_is_the_whole_document_its_positions_its_extractor_and_its_scope(other, scope):
    manager = kvcore.BlockManager(16, 4, hash_bits=0)
    sources = computed(manager, QUARTER)
    assert manager.lookup(QUARTER).tokens == 8
    assert manager.lookup(other, **scope).tokens == 0
    with pytest.raises(kvcore.StateError, match="segment 0, which is not among the sources"):
        run(manager, manager.compose([other, [1]], **scope), sources)


def test_a_quarter_of_the_slots_take_a_quarter_of_the_blocks(manager):
    assert manager.lookup(Segment(QUARTER.tokens)).blocks_needed == 8
    sources = computed(manager, QUARTER)
    assert manager.stats().held == 2
    seq = manager.compose([[1, 2], QUARTER, [3]])
    assert seq.positions.tolist() == [0, 1, *range(5, 34, 4), 34]
    assert run(manager, seq, sources).positions.tolist() == [34, 0, 1]


def test_one_step_copies_the_documents_and_computes_their_boundaries(manager):
    a, b = computed(manager, A, B)
    seq = manager.compose([[1], B, A, [2, 3]], recompute=2)
    assert seq.splices.tolist() == [[3, 5], [7, 11]]
    step = manager.step()
    step.add(seq, seq.pending, sources=[a, b])
    tables = step.tables()

    def slots(of, indices):
        return [of.block_table[i // 4] * 4 + i % 4 for i in indices]

    assert tables.moves.T.tolist() == [
        slots(b, [2, 3]) + slots(a, [2, 3, 4, 5]),
        slots(seq, [3, 4, 7, 8, 9, 10]),
        [1, 1, 5, 5, 5, 5],
    ]
    assert tables.input_ids.tolist() == [2, 3, 1, 20, 21, 10, 11]
    assert tables.positions.tolist() == [11, 12, 0, 1, 2, 5, 6]
    assert tables.slot_mapping.tolist() == slots(seq, [11, 12, 0, 1, 2, 5, 6])
    assert tables.query_start_loc.tolist() == [0, 2, 5, 7]
    assert tables.seq_lens.tolist() == [13, 3, 7]
    assert tables.samples.tolist() == [True, False, False]
    paged = step.tables(form="flashinfer")
    assert (paged.indptr.tolist(), paged.last_page_len.tolist()) == ([0, 4, 5, 7], [1, 3, 3])
    out = {"moves": np.empty((7, 3), np.int32)}
    assert step.tables(out).moves.tolist() == [*tables.moves.tolist(), [-1] * 3]
    with pytest.raises(kvcore.ArgumentError, match="6 rows of moves"):
        step.tables({"moves": np.empty((5, 3), np.int64)})
    with pytest.raises(kvcore.ArgumentError, match="sampled has 2 rows"):
        step.commit([9, 9])
    step.commit([9, 0, 0])
    assert (seq.computed, seq.tokens[-1]) == (13, 9)


def test_only_what_comes_before_the_first_copy_is_cached(manager):
    sources = computed(manager, A)
    parts = [[1, 2, 3, 4, 5], A, [6] * 6]
    seq = manager.compose(parts)
    run(manager, seq, sources)
    assert not manager.origin(seq).store
    assert manager.lookup(seq.tokens).tokens == manager.compose(parts).computed == 4
    run(manager, manager.admit(seq.tokens))
    assert manager.compose(parts).computed == 4


def test_recomputing_whole_documents_gives_an_exact_prefix(manager):
    seq = manager.compose([A, B, [1]], recompute=6)
    assert len(run(manager, seq).moves) == 0
    assert manager.lookup(seq.tokens).tokens == 8


def test_the_step_holds_its_sources_and_they_are_no_victims():
    manager = kvcore.BlockManager(4, 4)
    (source,) = computed(manager, A)
    seq, other, step = manager.compose([A, [1]]), manager.admit([7] * 4), manager.step()
    run(manager, other)
    assert step.add(seq, 7, sources=source, victims=[source]) == 1
    assert step.add(seq, 7, sources=source, victims=[source, other]) == 0
    manager.release(source)
    assert manager.available == 0
    step.abort()
    assert manager.available == 4


def test_a_row_that_could_never_fit_beside_its_sources_is_an_error_and_not_a_shortage():
    manager = kvcore.BlockManager(5, 4)
    with pytest.raises(kvcore.CapacityError, match="need 6 blocks at once but the pool has 5"):
        manager.compose([[1] * 7, A, [2]])
    seq, sources = manager.compose([A, B, [2]]), computed(manager, A, B)
    with pytest.raises(kvcore.CapacityError, match="add fewer slots"):
        run(manager, seq, sources)
    step = manager.step()
    assert step.add(seq, 6, sources=sources) == 0
    step.commit()
    manager.release(sources.pop(0))
    assert len(run(manager, seq, sources).moves) == 4


def test_a_trimmed_sequence_copies_again_and_never_computes_those_slots(manager):
    sources = computed(manager, QUARTER)
    seq = manager.compose([QUARTER, [1]])
    run(manager, seq, sources)
    manager.reclaim(2, [seq])
    with pytest.raises(kvcore.StateError, match="not among the sources"):
        run(manager, seq)
    tables = run(manager, seq, sources)
    assert (len(tables.moves), tables.input_ids.tolist()) == (4, [1])


def test_a_source_must_be_complete_and_from_after_the_last_reset(manager):
    source, seq = manager.admit(A), manager.compose([A, [1]])
    with pytest.raises(kvcore.StateError, match="not fully computed"):
        run(manager, seq, source)
    run(manager, source)
    manager.reset()
    with pytest.raises(kvcore.StateError, match="before a reset"):
        run(manager, seq, source)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.admit(Segment([])), "tokens is empty"),
        (lambda m: m.admit(Segment([1, -1, 2], positions=[2], extractor="x")), r"tokens\[1\]"),
        (lambda m: m.admit(Segment([1, 2], positions=[1])), "needs an extractor"),
        (lambda m: m.admit(Segment([1, 2], positions=[], extractor="x")), "needs both"),
        (lambda m: m.admit(Segment([1, 2], positions=[1, 1], extractor="x")), "must rise"),
        (lambda m: m.admit(Segment([1, 2], positions=[2], extractor="x")), "within"),
        (lambda m: m.admit(A, media=[(0, 1, "image")]), "media"),
        (lambda m: m.admit(Segment(range(65))), "blocks"),
        (lambda m: m.lookup(Segment(range(2**20 + 1))), "divide the document"),
        (lambda m: m.admit(A).append([1]), "cannot append to a segment"),
        (lambda m: m.admit(A).truncate(1), "cannot truncate a segment"),
        (lambda m: m.prune(m.admit(A), []), "cannot prune a segment"),
        (lambda m: m.prune(m.compose([A, [1]]), []), "composed"),
        (lambda m: m.step().add(m.admit(A), 9), "only 8 slots left"),
        (lambda m: m.compose([]), "last part"),
        (lambda m: m.compose([[1], A]), "last part"),
        (lambda m: m.compose([A, []]), "last part"),
        (lambda m: m.compose([1, 2]), r"parts\[0\]"),
        (lambda m: m.compose(A), "parts"),
        (lambda m: m.compose([A, [1]], recompute=-1), "recompute"),
        (lambda m: m.compose([Segment([1, -1], positions=[0], extractor="x"), [1]]), "tokens"),
        (lambda m: Segment("text"), "tokens"),
        (lambda m: Segment([1], extractor=object()), "extractor"),
    ],
)
def test_misuse_is_refused_with_its_cause(manager, call, message):
    with pytest.raises(kvcore.Error, match=message):
        call(manager)
    manager.check()


@pytest.mark.parametrize(
    "options", [{"groups": [kvcore.Group("window", window=4)]}, {"stripes": kvcore.Stripes(1, 2)}]
)
def test_layer_groups_and_stripes_are_refused(options):
    manager = kvcore.BlockManager(16, 4, **options)
    for call in lambda: manager.admit(A), lambda: manager.compose([A, [1]]):
        with pytest.raises(kvcore.StateError, match="a segment needs a manager with"):
            call()


def test_a_segment_is_a_value():
    tokens = np.array([1, 2, 3], np.int32)
    segment = Segment(tokens)
    tokens[0] = 9
    assert {segment, pickle.loads(pickle.dumps(segment))} == {Segment([1, 2, 3])}
    assert (len(QUARTER), QUARTER.slots) == (32, 8)
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(pickle.dumps(segment)).tokens[0] = 9
