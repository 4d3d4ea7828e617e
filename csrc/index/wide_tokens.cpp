#include "index/wide_tokens.hpp"

#include <string>

#include "containers/fail.hpp"
#include "containers/vectorised.hpp"

namespace kvcore {
namespace {

// A longer stretch, such as a video's, becomes several media, so that each digest fits a label.
constexpr std::uint32_t kLongestStretch = 4096;

// Returns the bits of all the ids, or-ed together.
KVCORE_VECTORISED std::uint64_t copy_low_halves(const std::int64_t* __restrict source,
                                                std::size_t count, Token* __restrict target) {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < count; ++i) {
    bits |= static_cast<std::uint64_t>(source[i]);
    target[i] = static_cast<Token>(source[i]);
  }
  return bits;
}

}  // namespace

void narrow_tokens(std::span<const std::int64_t> tokens, Token* target, std::vector<Media>& media) {
  if (copy_low_halves(tokens.data(), tokens.size(), target) <= kMaxCount) return;
  Media* stretch = nullptr;
  // An image repeats a few ids. Where that pattern breaks the next image begins, and the key of the
  // first must not depend on it.
  std::uint32_t period = 0;
  for (std::uint32_t i = 0; i < tokens.size(); ++i) {
    const std::int64_t id = tokens[i];
    if (id < 0) fail(ErrorKind::kArgument, "tokens[", i, "] is ", id, " but cannot be negative");
    target[i] = static_cast<Token>(id > kMaxCount ? kMaxCount : id);
    if (id <= kMaxCount) continue;
    if (stretch == nullptr || stretch->end != i || i - stretch->start == kLongestStretch ||
        (period > 0 && id != tokens[i - period])) {
      // The digest has no type, which keeps it apart from the caller's own.
      stretch = &media.emplace_back(Media{.start = i});
      period = 0;
    } else if (period == 0 && id == tokens[stretch->start]) {
      period = i - stretch->start;
    }
    stretch->end = i + 1;
    stretch->digest.value.append(reinterpret_cast<const char*>(&id), sizeof id);
  }
}

}  // namespace kvcore
