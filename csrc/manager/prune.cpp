// Eviction inside a live sequence.
#include <algorithm>
#include <numeric>
#include <utility>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

constexpr BlockId kUndecided = -1;

void check_keep(const Sequence& seq, std::span<const std::int32_t> keep) {
  if (seq.in_step() || seq.loading > 0) {
    fail(ErrorKind::kState, "cannot prune a sequence that is loading or in an open step");
  }
  if (!seq.is_ordinary_from(0)) {
    fail(ErrorKind::kState, "cannot prune a segment, or a sequence that is composed of segments");
  }
  for (std::int32_t last = -1; const std::int32_t& index : keep) {
    if (index <= std::exchange(last, index) || std::cmp_greater_equal(index, seq.computed)) {
      fail(ErrorKind::kArgument, "keep[", &index - keep.data(), "] is ", index,
           ", but the indices must rise, and lie within the ", seq.computed, " computed tokens");
    }
  }
  if (keep.empty() && seq.computed == seq.tokens.size()) {
    fail(ErrorKind::kArgument, "keep is empty, but a sequence has at least 1 token");
  }
}

}  // namespace

// The table from position `first` on. A private block whose survivors need not move serves as it
// is, and one that is the sequence's alone can be written to. (Renumbering writes to
// them all.) The rest are left undecided.
std::vector<BlockId> Core::reuse_blocks(const Sequence& seq, std::span<const std::int32_t> keep,
                                        std::uint32_t first, bool renumber) const {
  const std::size_t size = options_.block_size;
  const Table& table = seq.tables[0];
  std::vector<BlockId> blocks(blocks_for(static_cast<std::uint32_t>(keep.size())) - first,
                              kUndecided);
  std::vector<bool> is_taken(table.end());
  // First those that need no copy at all, then those whose first survivor stays in its slot.
  for (const bool must_be_whole : {true, false}) {
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const auto slots = keep.subspan((first + i) * size)
                             .first(std::min(size, keep.size() - ((first + i) * size)));
      const auto from = static_cast<std::size_t>(slots.front());
      const std::size_t old = from / size;
      if (blocks[i] != kUndecided || from % size != 0 || old < table.hold.end || is_taken[old])
        continue;
      const bool is_own = arena_.references(table.blocks[old]) == 1;
      const bool is_whole = std::cmp_equal(slots.back(), from + slots.size() - 1);
      if (must_be_whole ? is_whole && (is_own || !renumber) : is_own) {
        blocks[i] = table.blocks[old];
        is_taken[old] = true;
      }
    }
  }
  auto next = blocks.begin();
  for (std::uint32_t old = std::max(first, table.hold.end); old < table.end(); ++old) {
    next = std::find(next, blocks.end(), kUndecided);
    if (next == blocks.end()) break;
    if (!is_taken[old] && arena_.references(table.blocks[old]) == 1) *next = table.blocks[old];
  }
  return blocks;
}

Pruned Core::prune(Sequence& seq, std::span<const std::int32_t> keep, bool renumber,
                   SequenceIds victims) {
  check_plain("prune");
  check_keep(seq, keep);
  check_victims(victims);
  const std::uint32_t size = options_.block_size;
  const auto kept = static_cast<std::uint32_t>(keep.size());
  Pruned result{.positions = std::vector<std::int64_t>(kept)};
  std::ranges::transform(keep, result.positions.begin(), [&](std::int32_t index) {
    return seq.position_of(static_cast<std::uint32_t>(index));
  });
  if (kept == seq.computed && !(renumber && seq.gaps)) {
    seq.reserved = 0;
    cut(seq, blocks_for(kept));  // only reserved blocks go, and those are in no run
    return result;
  }
  if (renumber) std::iota(result.positions.begin(), result.positions.end(), 0);

  std::uint32_t unchanged = 0;
  while (unchanged < kept && std::cmp_equal(keep[unchanged], unchanged) &&
         result.positions[unchanged] == seq.position_of(unchanged))
    ++unchanged;
  const std::uint32_t first = unchanged / size;
  Table& table = seq.tables[0];
  prepare_cut(seq, first);
  std::vector<BlockId> blocks = reuse_blocks(seq, keep, first, renumber);
  std::vector<BlockId> reused = blocks;
  const auto needed = static_cast<std::uint32_t>(std::erase(reused, kUndecided));

  // The blocks that it lets go of are read before any is written, so they count as room: at once,
  // or when the victims that share them let go too.
  Room room = open_room();
  tree_.for_each_run(table.held_from(first), [&](RunId id) {
    const Run& run = tree_.run(id);
    room.give_up(table, tree_.extent(tree_.extent_on(id, table.path())).holders(), run.begin,
                 run.end);
  });
  std::ranges::sort(reused);
  for (std::uint32_t at = std::max(first, table.hold.end); needed > 0 && at < table.end(); ++at) {
    if (std::ranges::binary_search(reused, table.blocks[at])) continue;
    room.give_up(table, arena_.references(table.blocks[at]), at, at + 1);
  }
  seq.call = ++call_;
  room.budget().need(0, needed);
  if (const std::uint64_t missing = plan(room, victims)) return {.missing = missing};
  const Buffer<BlockId> old(table.blocks.view());
  Buffer<Token> tokens;
  tokens.reserve(std::size_t{kept} + (seq.tokens.size() - seq.computed) + size);
  for (const std::int32_t index : keep) tokens.push(seq.tokens[static_cast<std::size_t>(index)]);
  tokens.append(seq.tokens.view().subspan(seq.computed));
  const auto gaps = std::make_shared<Gaps>(
      Gaps{.positions = result.positions,
           .next = renumber ? kept : seq.position_of(seq.computed),
           .dropped = (seq.gaps ? seq.gaps->dropped : 0) + (seq.computed - kept)});
  // After trimming, the tokens that are not computed may have gaps too.
  for (std::uint32_t i = seq.computed; seq.gaps && !renumber && i < seq.gaps->positions.size();
       ++i) {
    gaps->positions.push_back(seq.position_of(i));
    gaps->next = seq.gaps->next;
  }
  result.copies.reserve(kept - (first * size));

  trim(room);
  arena_.retain(reused);
  const bool is_lossy = seq.loss.begin != kNone;
  seq.reserved = 0;
  cut(seq, first);
  if (is_lossy) seq.loss.add(Fidelity::kDerived, first, first);
  gather(room.demand());
  for (BlockId& block : blocks) {
    if (block == kUndecided) block = draw(0, 1, seq.want.home)[0];
  }
  table.blocks.append(blocks);
  const auto slot = [size](const Buffer<BlockId>& ids, std::uint32_t index) {
    return (std::int64_t{ids[index / size]} * size) + (index % size);
  };
  for (std::uint32_t index = first * size; index < kept; ++index) {
    const SlotCopy copy{slot(old, static_cast<std::uint32_t>(keep[index])),
                        slot(table.blocks, index)};
    if (copy.source != copy.target) result.copies.push_back(copy);
  }

  seq.tokens = std::move(tokens);
  tree_.let_go_of_old_tokens(table.hold);
  seq.gaps = gaps;
  seq.computed = kept;
  seq.stamp = ++stamp_;
  seq.publish_limit = std::min(seq.publish_limit, first);
  seq.hit_limit = std::min(seq.hit_limit, first * size);
  static_cast<void>(seq.marks.truncate(std::max(first * size, 1U)));  // its salt stays
  drop_fragment(seq);
  has_gaps_ = true;
  return result;
}

}  // namespace kvcore
