"""What Prometheus reads from the collector."""

import numpy as np
import pytest
from dict_tier import DictBackend, DictTier
from event_rig import serve
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kvcore
from kvcore.cluster.metrics import CacheCollector
from kvcore.storage import Mover, Storage


def registry_of(managers):
    registry = CollectorRegistry()
    registry.register(CacheCollector(managers))
    return registry


def scrape(registry):
    return {
        (sample.name.removeprefix("kvcore_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_a_scrape_shows_hits_occupancy_evictions_and_transfers_by_tier():
    manager = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier("host", 8)])
    registry = registry_of(manager)
    serve(manager, range(16))
    serve(manager, [7] * 8)  # spills the last two blocks
    seq = manager.admit(range(13))
    assert manager.load(seq) == 0
    assert scrape(registry)["tier_transfers", "default", "host"] > 0
    while transfers := manager.transfers():
        for transfer in transfers:
            transfer.finish()
    values = scrape(registry)

    def by_tier(name):
        return [values[f"tier_{name}", "default", tier] for tier in ("device", "host")]

    assert (values["requests_total", "default"], values["prompt_tokens_total", "default"]) == (
        3,
        37,
    )
    assert by_tier("hit_tokens_total") == [8, 4]
    assert by_tier("capacity_blocks") == [4, 8]
    assert by_tier("held_blocks") == [3, 0]
    assert by_tier("evicted_blocks_total") == [3, 0]
    assert (by_tier("written_blocks_total")[1], by_tier("read_blocks_total")[1]) == (3, 1)
    assert by_tier("transfers") == by_tier("failed_blocks_total") == [0, 0]


def test_a_mover_shows_an_outage_in_which_no_transfer_fails():
    def refuse(call):
        raise ConnectionError("down")

    backend = DictBackend()
    storage = Storage(np.zeros((1, 2, 4, 4, 1, 8), np.float16), [DictTier(backend=backend)])
    with Mover(storage, kvcore.BlockManager(4, 4, tiers=storage.tiers)) as mover:
        registry = registry_of(mover)
        assert scrape(registry)["tier_reachable", "default", "store"] == 1
        backend.before = refuse
        mover.probe(range(9))
        mover.drain()
        values = scrape(registry)
    assert values["tier_reachable", "default", "store"] == 0
    assert values["failed_probes_total", "default"] == 1
    assert values["tier_failed_blocks_total", "default", "store"] == 0


def test_totals_are_counters_and_the_rest_are_gauges():
    families = {
        family.name: family.type for family in registry_of(kvcore.BlockManager(4, 4)).collect()
    }
    assert (families["kvcore_tier_hit_tokens"], families["kvcore_sequences"]) == (
        "counter",
        "gauge",
    )


def test_names_stay_text():
    name = 'a"} 1\nkvcore_forged{x="é\\'
    manager = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier(name, 8)])
    values = scrape(registry_of({name: manager, "b": kvcore.BlockManager(2, 4)}))
    assert values["tier_capacity_blocks", name, name] == 8
    assert values["tier_capacity_blocks", "b", "device"] == 2
    assert not [key for key in values if key[0] == "forged"]


def test_a_second_collector_is_refused_as_its_series_would_clash():
    manager = kvcore.BlockManager(4, 4)
    with pytest.raises(ValueError, match="Duplicated"):
        registry_of(manager).register(CacheCollector(manager))


def test_other_things_than_named_managers_are_refused():
    manager = kvcore.BlockManager(4, 4)
    for managers in (None, [manager], {0: manager}, {"\ud800": manager}):
        with pytest.raises(kvcore.Error, match="name"):
            CacheCollector(managers)
