#include "manager/splices.hpp"

#include <algorithm>

#include "containers/fail.hpp"

namespace kvcore {

void check_splice_fits(const BlockPool& pool, std::uint32_t end, std::uint64_t source_slots,
                       const char* advice) {
  const std::uint64_t blocks = pool.blocks_for(end) + (source_slots / pool.block_size());
  if (blocks <= pool.capacity().usable()) return;
  fail(ErrorKind::kCapacity, "a sequence of ", end,
       " slots and the segments that it copies from need ", blocks,
       " blocks at once but the pool has ", pool.capacity().usable(), "; ", advice);
}

const Sequence& Splices::find_source(const Sequence& seq, std::size_t number) const {
  const Prompt& segment = (*seq.tokens().inserts)[number].segment;
  const char* fault = "is not among the sources; admit it under the same scope, and pass it";
  for (const Sequence* source : sources_) {
    if (source->tokens().marks.at(0) != segment.marks.at(0) ||
        !std::ranges::equal(source->tokens().ids.view(), segment.tokens())) {
      continue;
    }
    if (source->computed() < source->tokens().size()) {
      fault = "is not fully computed; commit its rows, or load it, first";
    } else if (!source->is_current()) {
      fault = "was computed before a reset or a drop; admit it again";
    } else if (seq.want().worst == Fidelity::kExact && source->loss().is_any()) {
      fault = "has been through a lossy codec; admit it with exact too";
    } else {
      return *source;
    }
  }
  fail(ErrorKind::kState, "a row has slots that are copied from its segment ", number, ", which ",
       fault);
}

void Splices::plan(Step& step, Row& row) {
  const TokenList& tokens = row.seq->tokens();
  if (tokens.marks.is_segment()) {
    row.samples = false;
    if (row.end <= tokens.size()) return;
    fail(ErrorKind::kArgument, "count is ", row.count(), " but the segment has only ",
         tokens.size() - row.start, " slots left");
  }
  const std::vector<Insert>& inserts = *tokens.inserts;
  std::vector<const Sequence*> used;
  std::uint64_t source_slots = 0;
  const auto first = std::ranges::upper_bound(inserts, row.start, {},
                                              [](const Insert& it) { return it.slots.end; });
  for (auto insert = first; insert != inserts.end() && insert->slots.begin < row.end; ++insert) {
    const Splice slots{std::max(insert->slots.begin, row.start),
                       std::min(insert->slots.end, row.end)};
    if (slots.begin == slots.end) continue;
    const Sequence& source =
        find_source(*row.seq, static_cast<std::size_t>(insert - inserts.begin()));
    const std::uint32_t length = source.tokens().size();
    if (std::ranges::find(used, &source) == used.end()) {
      used.push_back(&source);
      check_splice_fits(pool_, row.end, source_slots += length,
                        "add fewer slots in a step, or raise num_blocks");
    }
    Move move{.source = source.tables()[0].copy_ids(0, length / pool_.block_size()),
              .row = static_cast<std::uint32_t>(&row - step.rows.data()),
              .slots = slots,
              .first = insert->first + (slots.begin - insert->slots.begin),
              .shift = insert->shift};
    planned_.push_back({.source = &source, .move = std::move(move)});
  }
  reserve_more(step.moves, planned_.size());
}

void Splices::apply(Step& step, Planned& planned) noexcept {
  Move& move = planned.move;
  move.source.share(pool_, planned.source->tables()[0], 0, move.source.end());
  if (planned.source->loss().is_any())
    step.rows[move.row].seq->inherit_loss(move.slots.begin / pool_.block_size());
  step.moves.push_back(std::move(move));
}

}  // namespace kvcore
