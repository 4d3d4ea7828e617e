#include "manager/prune.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

constexpr BlockId kUndecided = -1;

void check_keep(const Sequence& seq, std::span<const std::int32_t> keep) {
  if (seq.in_step() || seq.loading() > 0) {
    fail(ErrorKind::kState, "cannot prune a sequence that is loading or in an open step");
  }
  if (!seq.tokens().is_ordinary_from(0)) {
    fail(ErrorKind::kState, "cannot prune a segment, or a sequence that is composed of segments");
  }
  for (std::int32_t last = -1; const std::int32_t& index : keep) {
    if (index <= std::exchange(last, index) || std::cmp_greater_equal(index, seq.computed())) {
      fail(ErrorKind::kArgument, "keep[", &index - keep.data(), "] is ", index,
           ", but the indices must rise, and lie within the ", seq.computed(), " computed tokens");
    }
  }
  if (keep.empty() && seq.computed() == seq.tokens().size()) {
    fail(ErrorKind::kArgument, "keep is empty, but a sequence has at least 1 token");
  }
}

// The table from position `first` on. A private block whose survivors need not move serves as it
// is, and one that is the sequence's alone can be written to. (Renumbering writes to
// them all.) The rest are left undecided.
std::vector<BlockId> reuse_blocks(const BlockPool& pool, const Sequence& seq,
                                  std::span<const std::int32_t> keep, std::uint32_t first,
                                  bool renumber) {
  const std::size_t size = pool.block_size();
  const BlockTable& table = seq.tables()[0];
  std::vector<BlockId> blocks(pool.blocks_for(static_cast<std::uint32_t>(keep.size())) - first,
                              kUndecided);
  std::vector<bool> is_taken(table.end());
  // First those that need no copy at all, then those whose first survivor stays in its slot.
  for (const bool must_be_whole : {true, false}) {
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const auto slots = keep.subspan((first + i) * size)
                             .first(std::min(size, keep.size() - ((first + i) * size)));
      const auto from = static_cast<std::size_t>(slots.front());
      const auto old = static_cast<std::uint32_t>(from / size);
      if (blocks[i] != kUndecided || from % size != 0 || old < table.hold().end || is_taken[old])
        continue;
      const bool is_own = !table.is_shared(pool, old);
      const bool is_whole = std::cmp_equal(slots.back(), from + slots.size() - 1);
      if (must_be_whole ? is_whole && (is_own || !renumber) : is_own) {
        blocks[i] = table.at(old);
        is_taken[old] = true;
      }
    }
  }
  auto next = blocks.begin();
  for (std::uint32_t old = std::max(first, table.hold().end); old < table.end(); ++old) {
    next = std::find(next, blocks.end(), kUndecided);
    if (next == blocks.end()) break;
    if (!is_taken[old] && !table.is_shared(pool, old)) *next = table.at(old);
  }
  return blocks;
}

// The survivors at these positions, and then the tokens that are not computed yet.
TokenList survivors(const Sequence& seq, std::span<const std::int32_t> keep,
                    const std::vector<std::int64_t>& positions, bool renumber,
                    std::uint32_t block_size) {
  const TokenList& old = seq.tokens();
  const std::uint32_t computed = seq.computed();
  Gaps gaps{.positions = positions,
            .next = renumber ? std::ssize(keep) : old.position_of(computed),
            .dropped = old.dropped() + (computed - keep.size())};
  // After trimming, the tokens that are not computed may have gaps too.
  for (std::uint32_t i = computed; old.gaps && !renumber && i < old.gaps->positions.size(); ++i) {
    gaps.positions.push_back(old.position_of(i));
    gaps.next = old.gaps->next;
  }
  TokenList tokens{.gaps = std::make_shared<const Gaps>(std::move(gaps)),
                   .inserts = old.inserts,
                   .marks = old.marks};
  tokens.ids.reserve(keep.size() + (old.size() - computed) + block_size);
  for (const std::int32_t index : keep) tokens.ids.push(old.ids[static_cast<std::size_t>(index)]);
  tokens.ids.append(old.ids.view().subspan(computed));
  return tokens;
}

}  // namespace

Pruned prune(BlockPool& pool, AllocationPlan& plan, Sequence& seq,
             std::span<const std::int32_t> keep, bool renumber) {
  pool.check_plain("prune");
  seq.check_not_fixed("prune");
  check_keep(seq, keep);
  const std::uint32_t size = pool.block_size();
  const auto kept = static_cast<std::uint32_t>(keep.size());
  Pruned result{.positions = std::vector<std::int64_t>(kept)};
  std::ranges::transform(keep, result.positions.begin(), [&](std::int32_t index) {
    return seq.tokens().position_of(static_cast<std::uint32_t>(index));
  });
  if (kept == seq.computed() && !(renumber && seq.tokens().gaps)) {
    seq.end_reservation();
    return result;
  }
  if (renumber) std::iota(result.positions.begin(), result.positions.end(), 0);

  std::uint32_t unchanged = 0;
  while (unchanged < kept && std::cmp_equal(keep[unchanged], unchanged) &&
         result.positions[unchanged] == seq.tokens().position_of(unchanged))
    ++unchanged;
  const std::uint32_t first = unchanged / size;
  const BlockTable& table = seq.tables()[0];
  seq.prepare_cut(first);
  std::vector<BlockId> blocks = reuse_blocks(pool, seq, keep, first, renumber);
  std::vector<BlockId> reused = blocks;
  const auto needed = static_cast<std::uint32_t>(std::erase(reused, kUndecided));

  // The blocks that it lets go of are read before any is written, so they count as room: at once,
  // or when the victims that share them let go too.
  TrimPlan& trimming = plan.trimming();
  pool.tree().for_each_run(table.held_from(first), [&](RunId id) {
    const Run& run = pool.tree().run(id);
    trimming.give_up(table, table.extent(pool.tree(), id).holders(), run.begin, run.end);
  });
  std::ranges::sort(reused);
  for (std::uint32_t at = std::max(first, table.hold().end); needed > 0 && at < table.end(); ++at) {
    if (std::ranges::binary_search(reused, table.at(at))) continue;
    trimming.give_up(table, pool.arena().references(table.at(at)), at, at + 1);
  }
  plan.involve(seq);
  plan.need(0, needed);
  if (const std::uint64_t missing = plan.prepare()) return {.missing = missing};
  const Buffer<BlockId> old(table.ids());
  TokenList tokens = survivors(seq, keep, result.positions, renumber, size);
  result.copies.reserve(kept - (first * size));

  plan.apply([&] {
    pool.arena().retain(reused);
    seq.begin_prune(first);
  });
  for (BlockId& block : blocks) {
    if (block == kUndecided) block = plan.next(0, 1, seq.want().home)[0];
  }
  seq.end_prune(std::move(tokens), kept, blocks);
  const auto slot = [size](Blocks ids, std::uint32_t index) {
    return (std::int64_t{ids[index / size]} * size) + (index % size);
  };
  for (std::uint32_t index = first * size; index < kept; ++index) {
    const SlotCopy copy{slot(old.view(), static_cast<std::uint32_t>(keep[index])),
                        slot(table.ids(), index)};
    if (copy.source != copy.target) result.copies.push_back(copy);
  }
  return result;
}

}  // namespace kvcore
