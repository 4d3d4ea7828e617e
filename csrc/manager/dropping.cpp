#include "manager/dropping.hpp"

#include <algorithm>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

// After runs were forgotten. A sequence may be affected although it holds none of them.
void disown(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins,
            const auto& is_affected) noexcept {
  pins.end_stale();
  sequences.for_each([&](Sequence& seq) {
    if (!seq.tables().are_stale(pool.tree()) && !is_affected(seq.tokens())) return;
    loads.cancel(seq);
    seq.disown();
  });
  loads.settle();
}

bool is_within(std::string_view mark, const Owner& scope) noexcept {
  const Owner owner = owner_of(mark);
  return (scope.salt.empty() || owner.salt == scope.salt) &&
         (scope.adapter.empty() || owner.adapter == scope.adapter);
}

}  // namespace

void disown_stale(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins) noexcept {
  disown(pool, sequences, loads, pins, [](const TokenList&) { return false; });
}

void reset(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins) noexcept {
  pool.tree().reset();
  ++sequences.totals().counts.resets;
  disown(pool, sequences, loads, pins, [](const TokenList&) { return true; });
}

Dropped drop(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins,
             const Prefix& dropped) {
  Tree& tree = pool.tree();
  const Tokens tokens = dropped.tokens;
  if (tokens.size() > kMaxLength || tokens.size() % pool.block_size() != 0) {
    fail(ErrorKind::kArgument, "there are ", tokens.size(),
         " tokens, but they must be whole blocks of ", pool.block_size());
  }
  copy_tokens(tokens, nullptr);
  const auto whole = static_cast<std::uint32_t>(tokens.size() / pool.block_size());
  const Marks marks(dropped.marks, std::max(whole, 1U));
  if (whole == 0) {
    const Owner scope = owner_of(marks.at(0));
    const std::uint64_t blocks = tree.forget_below([&](RunId id) {
      return tree.run(id).parent == kRoot && is_within(tree.run(id).mark_text(), scope);
    });
    disown(pool, sequences, loads, pins,
           [&](const TokenList& own) { return is_within(own.marks.at(0), scope); });
    return {.blocks = blocks};
  }
  const Key key{tokens.data(), marks};
  const RunId top = tree.own_branch(key, whole);
  const std::uint32_t head =
      top != kNone ? tree.run(top).begin : std::min(tree.follow(key, whole).end, whole - 1);
  const std::uint64_t blocks =
      top == kNone ? 0 : tree.forget_below([top](RunId id) { return id == top; });
  disown(pool, sequences, loads, pins, [&](const TokenList& own) {
    return own.size() >= tokens.size() && own.marks.at(0) == marks.at(0) &&
           std::ranges::equal(tokens, own.ids.view().first(tokens.size()));
  });
  return {blocks, head};
}

}  // namespace kvcore
