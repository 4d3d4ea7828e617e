#include "manager/admission.hpp"

#include <algorithm>
#include <utility>

#include "containers/fail.hpp"
#include "manager/splices.hpp"

namespace kvcore {
namespace {

Buffer<Token> copy_prompt(BlockPool& pool, Tokens tokens) {
  pool.capacity().check_fits(tokens.size(), "prompt");
  Buffer<Token> ids(pool.tree().heap(), tokens.size());
  copy_tokens(tokens, ids.extend(tokens.size()));
  return ids;
}

}  // namespace

Admitted read_prompt(BlockPool& pool, Tokens tokens, const AdmitOptions& options) {
  Prompt prompt = options.segment ? pool.check_prompt(tokens, options)
                                  : Prompt(tokens, options.scope, {}, pool.block_size(),
                                           pool.options().key_lookahead);
  Admitted result{{.ids = copy_prompt(pool, prompt.tokens()), .marks = std::move(prompt.marks)}};
  if (tokens.size() < pool.options().key_lookahead)
    result.exact = 0;  // its first mark is not whole
  if (options.segment && !options.segment->positions.empty()) {
    const std::vector<std::int32_t>& positions = options.segment->positions;
    Gaps gaps{.positions = {positions.begin(), positions.end()},
              .dropped = tokens.size() - positions.size()};
    gaps.positions.resize(result.tokens.size(), positions.back());
    result.tokens.gaps = std::make_shared<const Gaps>(std::move(gaps));
  }
  return result;
}

Admitted read_parts(BlockPool& pool, std::span<const Part> parts, const AdmitOptions& options,
                    std::uint32_t recompute) {
  pool.check_can_splice();
  if (parts.empty() || parts.back().segment || parts.back().tokens.empty()) {
    fail(ErrorKind::kArgument,
         "the last part must be tokens, at least 1, so that there is a last token to compute");
  }
  if (options.segment || !options.scope.media.empty()) {
    fail(ErrorKind::kArgument, "a composed prompt cannot have media, or be a segment itself");
  }
  std::uint64_t length = 0;
  for (const Part& part : parts) length += part.tokens.size();
  if (length > kMaxLength) pool.capacity().refuse_length(length, "prompt");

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

    Insert insert{.segment = Prompt(part.tokens, options.scope, part.segment, pool.block_size()),
                  .slots = {.begin = static_cast<std::uint32_t>(tokens.size())},
                  .shift = start};
    for (std::size_t i = 0; i < (positions.empty() ? part.tokens.size() : positions.size()); ++i) {
      const std::size_t position = positions.empty() ? i : static_cast<std::size_t>(positions[i]);
      position < fresh ? static_cast<void>(++insert.first) : take(position);
    }
    insert.slots.end = static_cast<std::uint32_t>(tokens.size());
    if (insert.slots.begin < insert.slots.end) {
      check_splice_fits(pool, insert.slots.end, insert.segment.tokens().size(), "raise num_blocks");
    }
    // An extractor may also have left out all the rest.
    if (fresh < part.tokens.size()) exact = std::min(exact, insert.slots.begin);
    inserts->push_back(std::move(insert));
  }
  gaps->dropped = length - tokens.size();
  return {{.ids = copy_prompt(pool, tokens),
           .gaps = gaps->dropped > 0 ? gaps : nullptr,
           .inserts = inserts,
           .marks = Marks(options.scope, 0, pool.block_size())},
          exact};
}

SequenceId admit(BlockPool& pool, Sequences& sequences, Priorities& priorities, Admitted&& prompt,
                 const AdmitOptions& options) {
  const std::uint32_t length = prompt.tokens.size();
  Sequence seq(pool, sequences.totals(), std::move(prompt.tokens), options, prompt.exact);
  Wishes wishes = priorities.read(options, length);
  sequences.prepare_add();
  pool.migration().dormancy().note_prompt(seq.tokens().key(),
                                          seq.tokens().keyed() / pool.block_size());
  const Tree::Found hit = seq.find_hit(seq.want());
  seq.prepare_start(hit);
  const std::uint32_t blocks =
      options.store ? std::min(seq.tokens().keyed(), prompt.exact) / pool.block_size() : 0;
  wishes.usage = priorities.admit(seq, blocks, hit, options.kind);

  seq.start(hit, std::move(wishes), options.counted);
  pool.tree().tick();
  return sequences.add(std::move(seq));
}

}  // namespace kvcore
