#include "alloc/bitmap.hpp"

#include "containers/fail.hpp"

namespace kvcore {
namespace {

constexpr std::uint64_t kAll = ~std::uint64_t{0};
constexpr int kStretchesToTry = 32;

// The bits of `word` that lie in [begin, end), which must overlap it.
std::uint64_t mask(std::uint32_t word, std::uint32_t begin, std::uint32_t end) noexcept {
  const std::uint32_t base = word * 64;
  const std::uint64_t from = begin > base ? kAll << (begin - base) : kAll;
  return end - base < 64 ? from & ~(kAll << (end - base)) : from;
}

}  // namespace

std::uint32_t stretch_length(Blocks ids) noexcept {
  constexpr std::uint32_t kLanes = 16;
  const auto off_by = [ids](std::size_t i) {
    return static_cast<std::uint32_t>(ids[i] - ids[0]) ^ static_cast<std::uint32_t>(i);
  };
  if (ids.size() == 1 || off_by(1) != 0) return 1;
  std::uint32_t length = 1;
  for (; length + kLanes <= ids.size(); length += kLanes) {
    std::uint32_t any = 0;
#pragma GCC unroll 1  // left as a loop, it is vectorised
    for (std::size_t lane = 0; lane < kLanes; ++lane) any |= off_by(length + lane);
    if (any != 0) break;
  }
  while (length < ids.size() && off_by(length) == 0) ++length;
  return length;
}

void Bitmap::insert(std::uint32_t begin, std::uint32_t end) noexcept {
  for (std::uint32_t word = begin / 64; word * 64 < end; ++word) set(word, mask(word, begin, end));
}

void Bitmap::insert(Blocks members) noexcept {
  // Blocks that were allocated together mostly lie together, so go by stretches.
  for (std::size_t i = 0; i < members.size();) {
    const auto begin = static_cast<std::uint32_t>(members[i]);
    const std::uint32_t length = stretch_length(members.subspan(i));
    insert(begin, begin + length);
    i += length;
  }
}

void Bitmap::erase(std::uint32_t begin, std::uint32_t end) noexcept {
  for (std::uint32_t word = begin / 64; word * 64 < end; ++word) {
    clear(word, mask(word, begin, end));
  }
}

std::uint32_t Bitmap::next(std::uint32_t begin, std::uint32_t end) const noexcept {
  while (summary_[low_] == 0 && low_ + 1 < summary_.size()) ++low_;
  begin = std::max(begin, low_ * 4096);
  if (begin >= end) return end;
  std::uint32_t word = begin / 64;
  std::uint64_t bits = words_[word] & (kAll << (begin % 64));
  if (bits == 0) {
    std::uint32_t group = (word + 1) / 64;
    std::uint64_t words = summary_[group] & (kAll << ((word + 1) % 64));
    while (words == 0) {
      if (++group > end / 4096) return end;
      words = summary_[group];
    }
    word = (group * 64) + lowest(words);
    bits = words_[word];
  }
  return std::min((word * 64) + lowest(bits), end);
}

std::uint32_t Bitmap::next_gap(std::uint32_t begin, std::uint32_t end) const noexcept {
  std::uint32_t word = begin / 64;
  std::uint64_t gaps = ~words_[word] & (kAll << (begin % 64));
  while (gaps == 0 && (word + 1) * 64 < end) gaps = ~words_[++word];
  return std::min((word * 64) + lowest(gaps), end);
}

std::uint32_t Bitmap::find_stretch(std::uint32_t begin, std::uint32_t end,
                                   std::uint32_t count) const noexcept {
  for (int tried = 0; tried < kStretchesToTry; ++tried) {
    const std::uint32_t start = next(begin, end);
    if (end - start < count) break;
    begin = next_gap(start, start + count);
    if (begin - start == count) return start;
  }
  return end;
}

std::uint32_t Bitmap::take(std::uint32_t begin, std::uint32_t end,
                           std::span<BlockId> out) noexcept {
  BlockId* cursor = out.data();
  const BlockId* const full = cursor + out.size();
  while (cursor != full && (begin = next(begin, end)) != end) {
    const std::uint32_t word = begin / 64;
    const auto base = static_cast<BlockId>(word * 64);
    const std::uint64_t offered = words_[word] & mask(word, begin, end);
    std::uint64_t left = offered;
    if (left == kAll && full - cursor >= 64) {
      for (BlockId i = 0; i < 64; ++i) cursor[i] = base + i;
      cursor += 64;
      left = 0;
    }
    for (; left != 0 && cursor != full; left &= left - 1) {
      *cursor++ = base + static_cast<BlockId>(lowest(left));
    }
    clear(word, offered & ~left);
    begin = (word + 1) * 64;
  }
  return static_cast<std::uint32_t>(cursor - out.data());
}

void Bitmap::check() const {
  for (std::uint32_t word = 0; word < words_.size(); ++word) {
    audit((words_[word] != 0) == ((summary_[word / 64] & bit(word)) != 0),
          "the bitmap's summary is wrong about word ", word);
    audit(words_[word] == 0 || word / 64 >= low_, "the bitmap's searches skip word ", word);
  }
}

}  // namespace kvcore
