#include "manager/check.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "containers/fail.hpp"

namespace kvcore {

void Sequence::check_lane(std::uint32_t number) const {
  const Lane& lane = lanes()[number];
  const BlockTable& table = tables_[number];
  const std::uint32_t size = block_size();
  const std::uint32_t valid = computed_ + loading_ + (followed_ * size);
  const std::uint32_t state_end = !is_fixed() ? valid : table.ids().empty() ? 0 : state_tokens_;
  const std::uint32_t blocks = pool_->blocks_for(lane.is_state() ? state_end : reach());
  audit(!lane.is_state() || state_end <= valid, "a sequence has a state beyond what is computed");
  const std::uint32_t needed = std::max(lane.last(blocks), lane.is_full() ? reserved_ : 0);
  const bool may_have_more = is_fixed() || (totals_->has_spare_blocks && !lane.is_state());
  audit(may_have_more ? table.end() >= needed : table.end() == needed, "a table has ", table.end(),
        " blocks for ", frontier(), " slots and a reservation of ", reserved_);
  audit(table.hold().begin == (is_following() ? lane.last(followed_) : table.base()) &&
            table.base() >= lane.begin &&
            (lane.is_state() ? table.base() == lane.first(blocks)
                             : is_fixed() || table.base() <= lane.first(valid / size)),
        "a table starts at ", table.base(), ", which does not serve ", valid, " tokens");
  audit(table.hold().end <= std::max(table.base(), lane.last(pool_->blocks_for(valid))),
        "a block is indexed before it is computed");
  audit(!is_current() || lane.is_state() ||
            table.hold().end >= lane.last(std::min(keyed() / size, publish_limit_)),
        "a computed block was not published");

  // The blocks that it may write to without looking. An earlier row's lookahead comes first.
  const auto is_lookahead = [&](std::uint32_t at) {
    bool found = false;
    for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
      found |= !row->voided && row->borrowed(number) <= at && at < row->blocks &&
               row->table(number).at(at) == table.at(at);
    }
    return found;
  };
  const bool writes_on = !lane.is_state() && (owns_frontier_ || is_fixed());
  for (std::uint32_t at = std::max(table.base(), writes_on ? frontier() / size : blocks);
       at < table.end(); ++at) {
    audit((!table.is_shared(*pool_, at) || is_lookahead(at)) && !has_row_on(number, at, true),
          "block ", table.at(at), " would be written to while others can read it");
  }

  for (RunId id = table.hold().run; id != kRoot; id = pool_->tree().run(id).parent) {
    const Run& run = pool_->tree().run(id);
    const std::size_t begin = std::size_t{run.begin} * size;
    const std::size_t end = std::min<std::size_t>(std::size_t{run.end} * size, valid);
    audit(end <= tokens_.keyed() && std::equal(tokens_.key().tokens + begin,
                                               tokens_.key().tokens + end, run.tokens.data()),
          "a sequence holds run ", id, ", which has other tokens");
    // Truncation may have removed media from the rest of its last block.
    audit(end < begin + size || run.mark_text() == tokens_.marks.at(run.begin),
          "a sequence holds run ", id, ", which has another scope");
    if (run.begin < table.base()) continue;
    const Traits& traits = table.extent(pool_->tree(), id).traits;
    audit(traits.state == State::kReady || begin >= computed_, "run ", id,
          " counts as computed before it has arrived");
    audit(traits.fidelity <= loss_.at(run.begin), "a sequence takes run ", id,
          " for more exact than it is");
  }

  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (lane.is_state()) {
      audit(
          !row->borrows_states || (!table.ids().empty() && !table.is_shared(*pool_, table.base())),
          "a row writes over a state that others can read");
      continue;
    }
    audit(
        lane.last(row->borrowed(number)) <= (may_have_more ? table.end() : lane.last(blocks)) &&
            (row->borrowed(number) <= lane.first(row->start / size) ||
             row->borrowed(number) < row->blocks || table.base() <= lane.first(row->start / size)),
        "a row borrows what its sequence lacks");
  }
}

void Sequence::check() const {
  audit(computed_ <= tokens_.size(), "a sequence has computed more than it knows");
  audit(sampled_end_ == 0 ||
            (sampled_end_ <= tokens_.size() && tokens_.ids[sampled_end_ - 1] == sampled_),
        "a sequence misremembers the token that it sampled");
  audit(!tokens_.gaps || tokens_.gaps->positions.size() <= tokens_.size(),
        "a sequence has positions for tokens that it lacks");
  audit(loading_ == 0 || (computed_ % block_size() == 0 &&
                          (overlaps() ? loading_ % block_size() == 0 : !in_step()) &&
                          (in_step() || !owns_frontier_)),
        "a sequence could write to blocks that it is loading");
  audit((loading_ > 0 || !overlaps()) && (in_step() || !has_lost_load()),
        "a sequence overlaps with a load that has ended");
  audit(!is_fixed() || (!in_step() && loading_ == 0 && !owns_frontier_),
        "a sequence's ids could change under the engine");
  audit(!is_following() || (computed_ == 0 && frontier() >= followed_ * block_size()),
        "a sequence follows a row that it has no slots in");
  audit(want_.worst != Fidelity::kExact || !loss_.is_any(),
        "a sequence that insists on exact KV has other");
  audit(!owns_frontier_ || tokens_.is_ordinary_from(frontier()),
        "a sequence would compute slots that are to be copied");
  for (const Insert& insert : tokens_.inserts ? *tokens_.inserts : std::span<const Insert>()) {
    const auto [begin, end] = insert.slots;
    audit(end < tokens_.size() &&
              (begin == end || (hit_limit_ <= begin && publish_limit_ <= begin / block_size())),
          "composed KV could pass for a prefix");
  }
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane) check_lane(lane);

  std::uint32_t next = frontier();
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    audit(row->seq == this, "a sequence lists another's row");
    audit(!row->borrows_states || (!row->voided && row->start == computed_),
          "a row borrows states that its sequence lacks");
    audit(!row->is_routine ||
              (!row->voided && row->end == tokens_.size() && tokens_.ids.has_room(row->end + 1)),
          "a routine row does not end where its sequence has room for a token");
    audit(!row->is_routine || (row->older.step == nullptr && row->end % block_size() != 0),
          "a routine row has an older one, or fills a block");
    if (row->voided) continue;
    audit(row->end == next, "a sequence's open rows do not follow each other");
    next = row->start;
  }
  audit(next == computed_ + (overlaps() ? loading_ : 0),
        "a sequence has scheduled slots that are in no row");
}

void check_pool(const BlockPool& pool,
                const std::function<void(const VisitTable&)>& for_each_table) {
  const Arena& arena = pool.arena();
  const std::span<const Tier> tiers = pool.tiers();
  // For each tier, size class and block.
  std::vector<std::vector<std::vector<std::uint32_t>>> counts;
  for (const Tier& tier : tiers) {
    tier.arena.check();
    counts.emplace_back();
    for (std::uint32_t size_class = 0; size_class < tier.per_slab.size(); ++size_class) {
      counts.back().emplace_back(tier.arena.id_bound(size_class));
    }
  }
  if (pool.options().null_block) std::fill_n(counts[kDevice][0].begin(), arena.per_slab(0), 1);
  Tree::Tally holds;
  Tree::Tally anchors;
  pool.transfers().tally(anchors);
  for_each_table([&](const BlockTable& table) {
    audit(table.ids().empty() || table.last() == table.ids().back(),
          "a table misremembers its last block");
    pool.tree().tally(table.hold(), table.path(), holds);
    for (const BlockId block : table.range(table.hold().end, table.end()))
      ++counts[kDevice][table.group()].at(static_cast<std::size_t>(block));
  });

  audit(pool.tree().replica_blocks() <= pool.options().replica_budget,
        "the replicas are over their budget");
  std::vector<std::uint32_t> idle_in_slab(arena.slabs());
  std::vector<std::uint64_t> idle_in_tier(tiers.size());
  pool.tree().check(holds, anchors, [&](const Extent& extent) {
    const Traits& traits = extent.traits;
    const Tier& tier = tiers[traits.tier];
    const bool is_loading_fragment = extent.holds > 0 && pool.tree().run(extent.run).is_fragment();
    if (extent.is_idle())
      idle_in_tier[traits.tier] += pool.lanes().units(traits.group, extent.blocks.size());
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
  for (std::uint32_t slab = 0; pool.lanes().groups() > 1 && slab < arena.slabs(); ++slab) {
    std::uint32_t used = 0;
    for (std::uint32_t group = 0; group < pool.lanes().groups(); ++group) {
      const auto own =
          std::span(counts[kDevice][group])
              .subspan(std::size_t{slab} * arena.per_slab(group), arena.per_slab(group));
      used += static_cast<std::uint32_t>(std::ssize(own) - std::ranges::count(own, 0U));
    }
    audit(arena.held_in(slab) == used - idle_in_slab[slab], "slab ", slab,
          " miscounts its held blocks");
  }
  for (std::uint32_t tier = 0; tier < tiers.size(); ++tier) {
    audit(pool.cached_in(tier) == idle_in_tier[tier], "tier ", tier,
          " miscounts its cached blocks");
  }
  for (const Tier& tier : tiers) {
    for (std::uint32_t size_class = 0; size_class < tier.per_slab.size(); ++size_class) {
      for (BlockId block = 0; const std::uint32_t found :
                              counts[static_cast<std::size_t>(&tier - tiers.data())][size_class]) {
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

namespace {

// Checks a row, and shows `visit` the tables with which it holds blocks itself.
void check_row(const BlockPool& pool, const Row& row, const VisitTable& visit) {
  const Lanes& lanes = pool.lanes();
  for (std::uint32_t lane = 0; lane < lanes.with_tokens(); ++lane) {
    audit(row.seq != nullptr || (row.voided && row.borrowed(lane) == 0), "a row lost its sequence");
    if (row.borrowed(lane) == row.blocks) continue;
    const BlockTable& table = row.table(lane);
    const std::uint32_t first =
        std::max(row.borrowed(lane), lanes[lane].first(row.start / pool.block_size()));
    audit(table.hold().begin <= std::max(first, row.own->parts[lane].unheld) &&
              table.end() == lanes[lane].last(row.blocks),
          "a row does not hold the blocks that its sequence let go");
    visit(table);
  }
  for (const Row::States& states : row.states()) {
    visit(states.input);
    BlockTable outputs(states.input.group(), 0);
    outputs.reserve(states.outputs.size());
    for (const Row::Output& output : states.outputs) outputs.extend({&output.block, 1});
    visit(outputs);
  }
}

}  // namespace

void check_all(const BlockPool& pool, Sequences& sequences, const Steps& steps, const Loads& loads,
               const Pins& pins) {
  pins.check();
  std::size_t linked = 0;
  std::size_t loading = 0;
  check_pool(pool, [&](const VisitTable& visit) {
    pins.for_each_table(visit);
    sequences.for_each([&](const Sequence& seq) {
      seq.check();
      seq.tables().for_each(visit);
      std::ranges::for_each(seq.own_states().tables(), visit);
      loading += seq.loading() > 0 ? 1 : 0;
      for (const Row* row = seq.newest().get(); row != nullptr; row = row->older.get()) ++linked;
    });
    loads.for_each([&](const BlockTables& pieces) {
      audit(loading-- > 0, "a load has outlived its end");
      pieces.for_each(visit);
    });
    steps.for_each([&](const Step& step) {
      for (const Copy& copy : step.copies) visit(copy.source);
      for (const Move& move : step.moves) visit(move.source);
      audit(std::cmp_equal(step.owns.size(),
                           std::ranges::count_if(
                               step.rows, [](const Row& row) { return row.own != nullptr; })),
            "a step miscounts the rows that have something of their own");
      for (const Row& row : step.rows) {
        linked -= row.seq == nullptr ? 0 : 1;
        check_row(pool, row, visit);
      }
      for (const Share& share : step.shares)
        linked -= step.followers->rows[share.index].seq == nullptr ? 0 : 1;
    });
  });
  audit(loading == 0, "a load was forgotten");
  audit(linked == 0, "the steps and the sequences disagree about the open rows");
}

}  // namespace kvcore
