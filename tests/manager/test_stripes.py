"""Each domain's tables, against a token-by-token statement of the layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcore
from kvcore import Group, Stripes


@given(
    heads=st.integers(1, 2),
    positions=st.integers(1, 4),
    piece=st.integers(1, 3),
    steps=st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=2), max_size=6),
    groups=st.integers(1, 2),
)
def test_each_domain_reads_back_its_own_tokens(heads, positions, piece, steps, groups):
    stripes = Stripes(heads, positions)
    manager = kvcore.BlockManager(
        240, piece * positions, stripes=stripes, groups=[Group()] * groups
    )
    seqs, step = [manager.admit(range(start, start + 60)) for start in (0, 100)], manager.step()
    memory = np.full((stripes.domains, 240 * piece), -1)
    for counts in steps:
        step.add(seqs, counts)
        whole, lengths = step.tables(group=groups - 1), []
        for domain, slots in enumerate(memory):
            tables = step.tables(group=groups - 1, domain=domain)
            assert tables.query_start_loc.tolist() == whole.query_start_loc.tolist()
            own = tables.slot_mapping >= 0
            assert (own == (whole.positions // piece % positions == domain % positions)).all()
            slots[tables.slot_mapping[own]] = tables.input_ids[own]
            ragged = step.tables(group=groups - 1, domain=domain, form="flashinfer")
            for row, seq in enumerate(seqs):
                tokens = seq.tokens[: whole.seq_lens[row]]
                wanted = tokens[np.arange(len(tokens)) // piece % positions == domain % positions]
                listed = ragged.indices[ragged.indptr[row] : ragged.indptr[row + 1]]
                assert listed.tolist() == tables.block_table[row, : len(listed)].tolist()
                length = max(len(listed) - 1, 0) * piece + ragged.last_page_len[row]
                assert length == tables.seq_lens[row]
                assert slots.reshape(-1, piece)[listed].ravel()[:length].tolist() == wanted.tolist()
            lengths.append(tables.seq_lens.copy())
        assert np.ptp(lengths, axis=0).max() <= piece
        step.commit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stripes": Stripes(1, 3)}, "multiple of the 3 positions"),
        ({"stripes": Stripes(4096, 2)}, "8192 domains"),
        ({"stripes": Stripes(2), "domains": 2}, "give only one"),
        ({"stripes": Stripes(1, 2), "groups": [Group("window", window=4)]}, "only full groups"),
        ({"stripes": (2, 2)}, "kvcore.Stripes"),
    ],
)
def test_impossible_stripes_are_refused(options, message):
    with pytest.raises(kvcore.Error, match=message):
        kvcore.BlockManager(8, **options)


@pytest.mark.parametrize("domain", [4, -1, "0"])
def test_a_domain_that_does_not_exist_is_refused(domain):
    with pytest.raises(kvcore.Error, match="domain"):
        kvcore.BlockManager(8, stripes=Stripes(2, 2)).step().tables(domain=domain)
