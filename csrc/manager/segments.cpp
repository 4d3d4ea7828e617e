// Segments, the sequences that are composed of them, and what their rows copy.
#include <algorithm>
#include <utility>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

const Sequence& find_source(const Sequence& seq, const Insert& insert, std::size_t number,
                            std::span<Sequence* const> sources, std::uint32_t epoch) {
  const char* fault = "is not among the sources; admit it under the same scope, and pass it";
  for (const Sequence* source : sources) {
    if (source->marks.at(0) != insert.segment.marks.at(0) ||
        !std::ranges::equal(source->tokens.view(), insert.segment.tokens())) {
      continue;
    }
    if (source->computed < source->tokens.size()) {
      fault = "is not fully computed; commit its rows, or load it, first";
    } else if (source->epoch != epoch) {
      fault = "was computed before a reset or a drop; admit it again";
    } else if (seq.want.worst == Fidelity::kExact && source->loss.begin != kNone) {
      fault = "has been through a lossy codec; admit it with exact too";
    } else {
      return *source;
    }
  }
  fail(ErrorKind::kState, "a row has slots that are copied from its segment ", number, ", which ",
       fault);
}

}  // namespace

void Core::check_can_splice() const {
  check_plain("a segment");
  if (options_.stripes.heads * options_.stripes.positions > 1) {
    fail(ErrorKind::kState, "a segment needs a manager without stripes");
  }
}

// While slots are copied, their sources are in the pool beside the sequence.
void Core::check_splice_fits(std::uint32_t end, std::uint64_t source_slots,
                             const char* advice) const {
  const std::uint64_t blocks = blocks_for(end) + (source_slots / options_.block_size);
  if (blocks <= usable(capacity_)) return;
  fail(ErrorKind::kCapacity, "a sequence of ", end,
       " slots and the segments that it copies from need ", blocks,
       " blocks at once but the pool has ", usable(capacity_), "; ", advice);
}

void Core::check_not_segment(const Sequence& seq, const char* call) {
  if (!seq.marks.is_segment()) return;
  fail(ErrorKind::kState, "cannot ", call, " a segment, whose tokens are its key; admit another");
}

SequenceId Core::admit_segment(Tokens tokens, const AdmitOptions& options, const Segment& segment) {
  Prompt prompt = check_prompt(tokens, options);
  std::shared_ptr<Gaps> gaps;
  if (!segment.positions.empty()) {
    gaps = std::make_shared<Gaps>();
    gaps->positions.assign(segment.positions.begin(), segment.positions.end());
    gaps->positions.resize(prompt.tokens().size(), segment.positions.back());
    gaps->dropped = tokens.size() - segment.positions.size();
  }
  const SequenceId id = admit(prompt.tokens(), std::move(prompt.marks), options, kMaxCount);
  has_gaps_ |= gaps != nullptr;
  sequences_[id.index].gaps = std::move(gaps);
  return id;
}

SequenceId Core::compose(std::span<const Part> parts, const AdmitOptions& options,
                         std::uint32_t recompute) {
  check_can_splice();
  if (parts.empty() || parts.back().segment || parts.back().tokens.empty()) {
    fail(ErrorKind::kArgument,
         "the last part must be tokens, at least 1, so that there is a last token to compute");
  }
  if (options.segment || !options.scope.media.empty()) {
    fail(ErrorKind::kArgument, "a composed prompt cannot have media, or be a segment itself");
  }
  std::uint64_t length = 0;
  for (const Part& part : parts) length += part.tokens.size();
  if (length > kMaxLength) refuse_length(length, "prompt");

  std::vector<Token> tokens;
  const auto inserts = std::make_shared<std::vector<Insert>>();
  const auto gaps = std::make_shared<Gaps>();
  std::uint32_t exact = kMaxCount;
  for (const Part& part : parts) {
    const std::int64_t start =
        std::exchange(gaps->next, gaps->next + std::ssize(part.tokens));  // in positions
    const Segment* const segment = part.segment ? &*part.segment : nullptr;
    const std::size_t fresh =
        std::min<std::size_t>(part.tokens.size(), segment != nullptr ? recompute : kMaxCount);
    const auto take = [&](std::size_t position) {
      tokens.push_back(part.tokens[position]);
      gaps->positions.push_back(start + static_cast<std::int64_t>(position));
    };
    for (std::size_t position = 0; position < fresh; ++position) take(position);
    if (segment == nullptr) continue;
    const std::vector<std::int32_t>& positions = segment->positions;

    Insert insert{.segment = Prompt(part.tokens, options.scope, part.segment, options_.block_size),
                  .slots = {.begin = static_cast<std::uint32_t>(tokens.size())},
                  .shift = start};
    for (std::size_t i = 0; i < (positions.empty() ? part.tokens.size() : positions.size()); ++i) {
      const std::size_t position = positions.empty() ? i : static_cast<std::size_t>(positions[i]);
      position < fresh ? static_cast<void>(++insert.first) : take(position);
    }
    insert.slots.end = static_cast<std::uint32_t>(tokens.size());
    if (insert.slots.begin < insert.slots.end) {
      check_splice_fits(insert.slots.end, insert.segment.tokens().size(), "raise num_blocks");
    }
    // An extractor may also have left out all the rest.
    if (fresh < part.tokens.size()) exact = std::min(exact, insert.slots.begin);
    inserts->push_back(std::move(insert));
  }
  gaps->dropped = length - tokens.size();

  const SequenceId id = admit(tokens, Marks(options.scope, 0, options_.block_size), options, exact);
  Sequence& seq = sequences_[id.index];
  seq.inserts = inserts;
  if (gaps->dropped > 0) seq.gaps = gaps;
  has_gaps_ |= gaps->dropped > 0;
  return id;
}

// What is left of its inserts after a truncation to `length` tokens.
std::shared_ptr<const std::vector<Insert>> Core::inserts_within(const Sequence& seq,
                                                                std::uint32_t length) {
  if (!seq.inserts || seq.inserts->empty() || seq.inserts->back().slots.end < length) {
    return seq.inserts;
  }
  const auto gone =
      std::ranges::find_if(*seq.inserts, [=](const Insert& it) { return it.slots.end >= length; });
  if (gone->slots.begin < length) {
    fail(ErrorKind::kArgument, "length is ", length, ", but slots ", gone->slots.begin, " to ",
         gone->slots.end, " are copied from a segment, and the last token must be computed");
  }
  return std::make_shared<const std::vector<Insert>>(seq.inserts->begin(), gone);
}

// For a new row of a segment or of a composed sequence.
void Core::note_splices(Row& row, Needs& needs) const {
  const Sequence& seq = *row.seq;
  if (seq.marks.is_segment()) {
    row.samples = false;
    if (row.end <= seq.tokens.size()) return;
    fail(ErrorKind::kArgument, "count is ", row.count(), " but the segment has only ",
         seq.tokens.size() - row.start, " slots left");
  }
  const std::uint32_t size = options_.block_size;
  std::vector<const Sequence*> sources;
  std::uint64_t source_slots = 0;
  const auto first = std::ranges::upper_bound(*seq.inserts, row.start, {},
                                              [](const Insert& it) { return it.slots.end; });
  for (auto insert = first; insert != seq.inserts->end() && insert->slots.begin < row.end;
       ++insert) {
    const Splice slots{std::max(insert->slots.begin, row.start),
                       std::min(insert->slots.end, row.end)};
    if (slots.begin == slots.end) continue;
    const Sequence& source =
        find_source(seq, *insert, static_cast<std::size_t>(insert - seq.inserts->begin()),
                    needs.sources, tree_.epoch());
    if (std::ranges::find(sources, &source) == sources.end()) {
      sources.push_back(&source);
      check_splice_fits(row.end, source_slots += source.tokens.size(),
                        "add fewer slots in a step, or raise num_blocks");
    }
    const Table& table = source.tables[0];
    Move move{.source = {.blocks = Buffer<BlockId>(table.range(0, source.tokens.size() / size))},
              .slots = slots,
              .first = insert->first + (slots.begin - insert->slots.begin),
              .shift = insert->shift};
    needs.splices.push_back({.row = &row, .source = &source, .move = std::move(move)});
  }
}

// The step takes hold of the sources. Needs room in step.moves.
void Core::begin_splices(Step& step, Needs& needs) noexcept {
  for (auto& [row, source, move] : needs.splices) {
    move.row = static_cast<std::uint32_t>(row - step.rows.data());
    move.source.hold = share(source->tables[0], 0, move.source.end());
    const std::uint32_t position = move.slots.begin / options_.block_size;
    if (source->loss.begin != kNone) row->seq->loss.add(Fidelity::kDerived, position, position);
    step.moves.push_back(std::move(move));
  }
}

}  // namespace kvcore
