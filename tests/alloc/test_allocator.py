import numpy as np
import pytest

import kvcore
from kvcore import BlockAllocator


def test_a_stretch_is_preferred_to_scattered_lower_ids():
    allocator = BlockAllocator(200)
    allocator.allocate(200)
    allocator.free([1, 3, 5, 7, *range(60, 140)])
    assert allocator.allocate(70).tolist() == list(range(60, 130))
    assert allocator.allocate(12).tolist() == [1, 3, 5, 7, *range(130, 138)]


def test_every_id_of_a_large_pool_is_handed_out_once():
    allocator = BlockAllocator(70_001)
    first = allocator.allocate(70_001)
    assert np.array_equal(first, np.arange(70_001))
    assert allocator.allocate_one() is None
    freed = np.random.default_rng(0).permutation(first)[:300]
    allocator.free(freed)
    assert sorted(allocator.allocate_one() for _ in freed) == sorted(freed)
    allocator.check()


def test_an_emptied_slab_serves_another_class():
    allocator = BlockAllocator(8, sizes=(1, 4))
    small = allocator.allocate(5)
    assert allocator.allocate_one(size_class=1) is None
    allocator.free(small[4])
    assert allocator.allocate_one(size_class=1) == 1
    assert allocator.available == 0


def test_partly_used_slabs_fill_before_an_empty_one_is_opened():
    allocator = BlockAllocator(12, sizes=(1, 4))
    allocator.allocate(8)
    allocator.free([0, 1, 2, 3, 5, 7])
    assert allocator.allocate(2).tolist() == [5, 7]
    assert allocator.count_available(size_class=1) == 2


@pytest.mark.parametrize("large", [1, 3, 100])
def test_a_stretch_over_many_slabs_and_domains_empties_only_the_slabs_within_it(large):
    allocator = BlockAllocator(300 * large, sizes=(1, large), domains=3)
    ids = allocator.allocate(300 * large)
    assert ids.tolist() == list(range(300 * large))
    allocator.free(ids[10 * large + 1 : 290 * large - 1])
    allocator.check()
    assert [allocator.count_available(size_class=1, domain=d) for d in range(3)] == [89, 100, 89]
    assert allocator.allocate(278, size_class=1).tolist() == list(range(11, 289))
    assert allocator.available == 2 * (large - 1)
    allocator.check()


def test_stripes_go_round_the_domains():
    allocator = BlockAllocator(12, domains=3)
    assert allocator.allocate(5, domain=[2, 0]).tolist() == [8, 0, 9, 1, 10]
    assert allocator.allocate(2, domain=2) is None
    assert allocator.allocate(2, domain=2, spill=True).tolist() == [11, 2]


def test_a_double_free_names_the_block_and_frees_nothing():
    allocator = BlockAllocator(4)
    allocator.allocate(3)
    with pytest.raises(kvcore.HandleError, match="block 1 is listed more often"):
        allocator.free([0, 1, 1])
    with pytest.raises(kvcore.HandleError, match="block 3 is not allocated"):
        allocator.free([0, 3])
    with pytest.raises(kvcore.HandleError, match="block 3 is not allocated"):
        allocator.retain([0, 3])
    assert [allocator.references(block) for block in range(4)] == [1, 1, 1, 0]


def test_an_impossible_count_is_just_too_many():
    assert BlockAllocator(4).allocate(10**30) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_blocks": 0}, "num_blocks is 0"),
        ({"sizes": []}, "sizes is empty"),
        ({"sizes": [1, 0]}, "sizes has a 0"),
        ({"sizes": [5, 7]}, "at least 35 units but the arena has 12"),
        ({"sizes": [2, 3], "slab_size": 4}, "multiple of 6"),
        ({"slab_size": 5}, "multiple of the slab size, 5"),
        ({"slab_size": 6, "domains": 3}, "number of slabs, 2"),
    ],
)
def test_a_bad_shape_is_explained(options, message):
    with pytest.raises(kvcore.ArgumentError, match=message):
        BlockAllocator(**{"num_blocks": 12} | options)


@pytest.mark.parametrize("options", [{"size_class": 1}, {"domain": 1}, {"domain": [0, -1]}])
def test_an_unknown_class_or_domain_is_an_error(options):
    with pytest.raises(kvcore.ArgumentError, match=next(iter(options))):
        BlockAllocator(4).allocate(1, **options)


@pytest.mark.parametrize("shape", [{}, {"domains": 4}, {"sizes": (1, 4)}])
def test_one_block_at_a_time_is_the_least_free_id(shape):
    allocator = BlockAllocator(20_000, **shape)
    allocator.allocate(20_000)
    freed = [19_999, 4096, 0, 4095, 64, 12_345, 63]
    allocator.retain(64)
    for block in freed:
        allocator.free(block)
    assert allocator.references(64) == 1
    allocator.free(64)
    for block, error in (64, kvcore.HandleError), (20_000, ValueError), (-1, ValueError):
        with pytest.raises(error, match=f"block {block}"):
            allocator.free(block)
    assert [allocator.allocate_one() for _ in range(8)] == [*sorted(freed), None]
    allocator.check()
