// The audit of the invariants that records.hpp states, and of who owns each block.
#include <algorithm>
#include <vector>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {

void Core::check_lane(const Sequence& seq, std::uint32_t number) const {
  const Lane& lane = lanes_[number];
  const Table& table = seq.tables[number];
  const std::uint32_t size = options_.block_size;
  const std::uint32_t valid = seq.computed + seq.loading;
  const std::uint32_t blocks = blocks_for(lane.is_state() ? valid : seq.frontier() + seq.loading);
  audit(table.end() == std::max(lane.last(blocks), lane.is_full() ? seq.reserved : 0),
        "a table has ", table.end(), " blocks for ", seq.frontier(), " slots and a reservation of ",
        seq.reserved);
  audit(table.hold.begin == table.base && table.base >= lane.begin &&
            (lane.is_state() ? table.base == lane.first(blocks)
                             : table.base <= lane.first(valid / size)),
        "a table starts at ", table.base, ", which does not serve ", valid, " tokens");
  audit(table.hold.end <= lane.last(blocks_for(valid)), "a block is indexed before it is computed");
  audit(seq.epoch != tree_.epoch() || lane.is_state() ||
            table.hold.end >= lane.last(std::min(seq.computed / size, seq.publish_limit)),
        "a computed block was not published");

  // The blocks that it may write to without looking.
  for (std::uint32_t at = std::max(table.base, seq.owns_frontier ? seq.frontier() / size : blocks);
       at < table.end(); ++at) {
    audit(at >= table.hold.end && arena_.references(table.path()[at], table.group) == 1 &&
              !has_row_on(seq, number, at, true),
          "block ", table.path()[at], " would be written to while others can read it");
  }

  for (RunId id = table.hold.run; id != kRoot; id = tree_.run(id).parent) {
    const Run& run = tree_.run(id);
    const std::size_t begin = std::size_t{run.begin} * size;
    const std::size_t end = std::min<std::size_t>(std::size_t{run.end} * size, valid);
    audit(std::equal(seq.tokens.data() + begin, seq.tokens.data() + end, run.tokens.data()),
          "a sequence holds run ", id, ", which has other tokens");
    // Truncation may have removed media from the rest of its last block.
    audit(end < begin + size || run.mark_text() == seq.marks.at(run.begin), "a sequence holds run ",
          id, ", which has another scope");
    if (run.begin < table.base) continue;
    const Traits& traits = tree_.extent(tree_.extent_on(id, table.path())).traits;
    audit(traits.state == State::kReady || begin >= seq.computed, "run ", id,
          " counts as computed before it has arrived");
    audit(traits.fidelity <= seq.loss.at(run.begin), "a sequence takes run ", id,
          " for more exact than it is");
  }

  for (const Row* row = seq.newest.get(); row != nullptr && !lane.is_state();
       row = row->older.get()) {
    audit(row->borrowed(number) <= blocks &&
              (row->borrowed(number) <= lane.first(row->start / size) ||
               row->borrowed(number) < row->blocks || table.base <= lane.first(row->start / size)),
          "a row borrows what its sequence lacks");
  }
}

void Core::check_sequence(const Sequence& seq) const {
  audit(seq.computed <= seq.tokens.size(), "a sequence has computed more than it knows");
  audit(!seq.gaps || seq.gaps->positions.size() <= seq.tokens.size(),
        "a sequence has positions for tokens that it lacks");
  audit((seq.loading > 0) == (std::ranges::count(loading_, &seq) == 1), "a load was forgotten");
  audit(seq.loading == 0 ||
            (!seq.in_step() && seq.computed % options_.block_size == 0 && !seq.owns_frontier),
        "a sequence could write to blocks that it is loading");
  audit(seq.want.worst != Fidelity::kExact || seq.loss.begin == kNone,
        "a sequence that insists on exact KV has other");
  audit(!seq.owns_frontier || seq.is_ordinary_from(seq.frontier()),
        "a sequence would compute slots that are to be copied");
  for (const Insert& insert : seq.inserts ? *seq.inserts : std::span<const Insert>()) {
    const auto [begin, end] = insert.slots;
    audit(end < seq.tokens.size() &&
              (begin == end ||
               (seq.hit_limit <= begin && seq.publish_limit <= begin / options_.block_size)),
          "composed KV could pass for a prefix");
  }
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) check_lane(seq, lane);

  std::uint32_t frontier = seq.frontier();
  for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    audit(row->seq == &seq, "a sequence lists another's row");
    if (row->voided) continue;
    audit(row->end == frontier, "a sequence's open rows do not follow each other");
    frontier = row->start;
  }
  audit(frontier == seq.computed, "a sequence has scheduled slots that are in no row");
}

void Core::check() const {
  // For each tier, size class and block.
  std::vector<std::vector<std::vector<std::uint32_t>>> counts;
  for (const Tier& tier : tiers_) {
    tier.arena.check();
    counts.emplace_back();
    for (std::uint32_t size_class = 0; size_class < tier.per_slab.size(); ++size_class) {
      counts.back().emplace_back(tier.arena.id_bound(size_class));
    }
  }
  if (options_.null_block) std::fill_n(counts[kDevice][0].begin(), arena_.per_slab(0), 1);
  const auto refer = [&](std::uint32_t group, BlockId block) {
    ++counts[kDevice][group].at(static_cast<std::size_t>(block));
  };
  Tree::Tally holds;
  Tree::Tally anchors;
  transfers_.tally(anchors);
  const auto tally = [&](const Table& table) {
    tree_.tally(table.hold, table.path(), holds);
    for (const BlockId block : table.range(table.hold.end, table.end())) refer(table.group, block);
  };

  Tree::Tally pins;
  pins_.for_each([&](std::uint32_t, const Pin& pin) {
    pin.tables.for_each(tally);
    pin.tables.for_each([&](const Table& table) { tree_.tally(table.hold, table.path(), pins); });
  });
  audit(tree_.pinned_blocks() <= options_.pin_budget, "the pins are over their budget");

  std::size_t linked = 0;
  sequences_.for_each([&](std::uint32_t, const Sequence& seq) {
    check_sequence(seq);
    seq.tables.for_each(tally);
    if (seq.away) seq.away->arriving.for_each(tally);
    for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) ++linked;
  });
  steps_.for_each([&](std::uint32_t, const Step& step) {
    for (const Copy& copy : step.copies) tally(copy.source);
    for (const Move& move : step.moves) tally(move.source);
    for (const Row& row : step.rows) {
      linked -= row.seq == nullptr ? 0 : 1;
      for (std::uint32_t lane = 0; lane < lanes_.with_tokens(); ++lane) {
        audit(row.seq != nullptr || (row.voided && row.borrowed(lane) == 0),
              "a row lost its sequence");
        if (row.borrowed(lane) == row.blocks) continue;
        const Table& table = row.table(lane);
        const std::uint32_t first =
            std::max(row.borrowed(lane), lanes_[lane].first(row.start / options_.block_size));
        audit(table.hold.begin <= first && table.end() == lanes_[lane].last(row.blocks),
              "a row does not hold the blocks that its sequence let go");
        tally(table);
      }
      for (const Row::States& states : row.states()) {
        tally(states.input);
        for (const Row::Output& output : states.outputs) refer(states.input.group, output.block);
      }
    }
  });
  audit(linked == 0, "the steps and the sequences disagree about the open rows");

  audit(tree_.replica_blocks() <= options_.replica_budget, "the replicas are over their budget");
  std::vector<std::uint32_t> idle_in_slab(arena_.slabs());
  std::vector<std::uint64_t> idle_in_tier(tiers_.size());
  tree_.check(holds, anchors, pins, [&](const Extent& extent) {
    const Traits& traits = extent.traits;
    const Tier& tier = tiers_[traits.tier];
    const bool is_loading_fragment = extent.holds > 0 && tree_.is_fragment(extent.run);
    if (extent.is_idle())
      idle_in_tier[traits.tier] += lanes_.units(traits.group, extent.blocks.size());
    audit(traits.codec == tier.exact_codec || traits.fidelity == Fidelity::kQuantized,
          "a quantized extent passes for better");
    for (const BlockId block : extent.blocks.view()) {
      audit(++counts[traits.tier][tier.class_of(traits)].at(static_cast<std::size_t>(block)) ==
                (is_loading_fragment ? 2U : 1U),
            "block ", block, " has two owners");
      if (extent.is_idle() && traits.tier == kDevice)
        ++idle_in_slab[static_cast<std::uint32_t>(block) / tier.per_slab[traits.group]];
      audit(tier.arena.domain_of(block, tier.class_of(traits)) == traits.domain, "block ", block,
            " is not in its extent's domain");
    }
  });
  for (std::uint32_t slab = 0; lanes_.groups() > 1 && slab < arena_.slabs(); ++slab) {
    std::uint32_t used = 0;
    for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
      const auto own =
          std::span(counts[kDevice][group])
              .subspan(std::size_t{slab} * arena_.per_slab(group), arena_.per_slab(group));
      used += static_cast<std::uint32_t>(std::ssize(own) - std::ranges::count(own, 0U));
    }
    audit(arena_.held_in(slab) == used - idle_in_slab[slab], "slab ", slab,
          " miscounts its held blocks");
  }
  for (std::uint32_t tier = 0; tier < tiers_.size(); ++tier) {
    audit(cached_in(tier) == idle_in_tier[tier], "tier ", tier, " miscounts its cached blocks");
  }
  for (const Tier& tier : tiers_) {
    for (std::uint32_t size_class = 0; size_class < tier.per_slab.size(); ++size_class) {
      for (BlockId block = 0; const std::uint32_t found :
                              counts[static_cast<std::size_t>(&tier - tiers_.data())][size_class]) {
        const std::uint32_t counted = tier.arena.is_allocated(block, size_class)
                                          ? tier.arena.references(block, size_class)
                                          : 0;
        audit(counted == found, "block ", block, " of tier '", tier.options.name.c_str(),
              "' counts ", counted, " references but has ", found);
        ++block;
      }
    }
  }
}

}  // namespace kvcore
