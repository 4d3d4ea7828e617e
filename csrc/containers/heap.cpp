#include "containers/heap.hpp"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "containers/chunks.hpp"

// CMake then keeps ASan out of this file, which alone may touch the tags and the gaps.
#ifdef KVCORE_POISON
#include <sanitizer/asan_interface.h>
#endif

namespace kvcore {
namespace {

constexpr std::size_t kChunk = chunks::kBytes;
constexpr std::size_t kLargestPiece = kChunk / 2;
// A cache that is hardly used does without a chunk.
constexpr std::size_t kFirstBytes = kChunk / 8;

// Tells ASan that of these `bytes` only the first `used` may be touched.
void mark([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes,
          [[maybe_unused]] std::size_t used) noexcept {
#ifdef KVCORE_POISON
  __asan_poison_memory_region(memory, bytes);
  __asan_unpoison_memory_region(memory, used);
#endif
}

std::size_t bin_of(std::uint32_t size) noexcept {
  const auto shift = static_cast<std::uint32_t>(std::bit_width(size)) - 4;
  return (shift * 8) + (size >> shift) - 24;  // from 0 for kLeast to 127 for a whole chunk
}

}  // namespace

// A chunk is aligned to its size. It has this, then its pieces, and then an empty piece in use.
struct Heap::Chunk {
  Heap* heap;

  static Chunk* of(void* memory) noexcept {
    return reinterpret_cast<Chunk*>(static_cast<char*>(memory) -
                                    (reinterpret_cast<std::uintptr_t>(memory) % kChunk));
  }
};

// No two gaps are neighbours. Only a gap has the links; in any other piece the data begin there.
struct Heap::Piece {
  static constexpr std::uint32_t kTag = 8;
  static constexpr std::uint32_t kGap = 1;
  static constexpr std::size_t kWhole = kChunk - sizeof(Chunk) - kLeast;  // of an empty chunk

  std::uint32_t size;        // with the tag
  std::uint32_t gap_before;  // its size, or 0; kGap if this is one
  Piece* next;
  Piece* previous;

  static Piece* of(void* memory) noexcept {
    return reinterpret_cast<Piece*>(static_cast<char*>(memory) - kTag);
  }
  static std::uint32_t size_for(std::size_t bytes) noexcept {
    return static_cast<std::uint32_t>(
        std::max(kLeast, (bytes + kTag + kAlignment - 1) / kAlignment * kAlignment));
  }
  Piece* at(std::ptrdiff_t offset) noexcept {
    return reinterpret_cast<Piece*>(reinterpret_cast<char*>(this) + offset);
  }
  [[nodiscard]] bool is_gap() const noexcept { return gap_before == kGap; }
  Piece* after() noexcept { return at(size); }
  void set_size(std::size_t bytes) noexcept { size = static_cast<std::uint32_t>(bytes); }
  Piece* begin(std::size_t bytes) noexcept {
    set_size(bytes);
    gap_before = 0;
    return this;
  }
};

Heap::Heap(std::uint64_t bytes) noexcept : most_chunks_(chunks::most_for(bytes)) {}

Heap::~Heap() {
  if (spare_ != nullptr) unmap(spare_);
}

Heap& Heap::of(void* memory) noexcept { return *Chunk::of(memory)->heap; }

void* Heap::allocate(std::size_t bytes) noexcept {
  if (bytes > kLargestPiece) return nullptr;
  if (refused_ < kFirstBytes) {
    refused_ += bytes;
    return nullptr;
  }
  const std::uint32_t size = Piece::size_for(bytes);
  Piece* piece = find(size);
  if (piece != nullptr) {
    unlink(piece);
  } else {
    piece = spare_ != nullptr ? std::exchange(spare_, nullptr) : grow();
    if (piece == nullptr) return nullptr;
  }
  piece->gap_before = 0;
  keep(piece, size);
  mark(piece->at(Piece::kTag), bytes, bytes);
  return piece->at(Piece::kTag);
}

void Heap::free(void* memory) noexcept { release(Piece::of(memory)); }

bool Heap::resize(void* memory, std::size_t bytes) noexcept {
  if (bytes > kLargestPiece) return false;
  const std::uint32_t size = Piece::size_for(bytes);
  Piece* const piece = Piece::of(memory);
  const std::size_t had = piece->size - Piece::kTag;
  if (Piece* const next = piece->after(); next->is_gap()) {
    if (std::uint32_t{piece->size} + next->size < size) return false;
    unlink(next);
    piece->set_size(std::size_t{piece->size} + next->size);
  }
  if (piece->size < size) return false;
  keep(piece, size);
  mark(memory, had, bytes);
  return true;
}

void Heap::free_front(void* memory, std::size_t bytes) noexcept {
  Piece* const front = Piece::of(memory);
  front->at(static_cast<std::ptrdiff_t>(bytes))->begin(front->size - bytes);
  front->set_size(bytes);
  release(front);
}

// The first of its own list if that fits, or else of the next list with larger gaps.
Heap::Piece* Heap::find(std::uint32_t size) const noexcept {
  std::size_t bin = bin_of(size);
  if (bins_[bin] != nullptr && bins_[bin]->size >= size) return bins_[bin];
  for (++bin; bin < kBins; bin = (bin | 63U) + 1) {
    if (const std::uint64_t bits = filled_[bin / 64] >> (bin % 64))
      return bins_[bin + static_cast<std::size_t>(std::countr_zero(bits))];
  }
  return nullptr;
}

// The one piece of a new chunk, or null.
Heap::Piece* Heap::grow() noexcept {
  if (chunks_ == most_chunks_) return nullptr;
  void* const start = chunks::take();
  if (start == nullptr) return nullptr;
  mark(start, kChunk, 0);
  ++chunks_;
  auto* const whole = reinterpret_cast<Piece*>(new (start) Chunk{.heap = this} + 1);
  whole->begin(Piece::kWhole)->after()->begin(0);
  return whole;
}

void Heap::unmap(Piece* whole) noexcept {
  mark(Chunk::of(whole), kChunk, kChunk);
  chunks::give_back(Chunk::of(whole));
  --chunks_;
}

// Puts the first `size` bytes of a piece to use, and makes a gap of the rest. No gap follows it.
void Heap::keep(Piece* piece, std::uint32_t size) noexcept {
  const std::size_t rest = piece->size - size;
  if (rest < kLeast) {
    piece->after()->gap_before = 0;
    return;
  }
  piece->set_size(size);
  link(piece->after()->begin(rest));
}

void Heap::release(Piece* piece) noexcept {
  std::size_t size = piece->size;
  mark(piece->at(Piece::kTag), size, 0);  // with the next tag, which free_front() has just made
  if (Piece* const next = piece->after(); next->is_gap()) {
    unlink(next);
    size += next->size;
  }
  if (piece->gap_before > 0) {
    size += piece->gap_before;
    piece = piece->at(-std::ptrdiff_t{piece->gap_before});
    unlink(piece);
  }
  piece->set_size(size);
  if (size < Piece::kWhole) return link(piece);
  if (spare_ != nullptr) unmap(spare_);
  spare_ = piece;
}

void Heap::link(Piece* gap) noexcept {
  const std::size_t bin = bin_of(gap->size);
  gap->gap_before = Piece::kGap;
  gap->after()->gap_before = gap->size;
  gap->previous = nullptr;
  gap->next = std::exchange(bins_[bin], gap);
  if (gap->next != nullptr) gap->next->previous = gap;
  filled_[bin / 64] |= std::uint64_t{1} << (bin % 64);
}

void Heap::unlink(Piece* gap) noexcept {
  const std::size_t bin = bin_of(gap->size);
  (gap->previous != nullptr ? gap->previous->next : bins_[bin]) = gap->next;
  if (gap->next != nullptr) gap->next->previous = gap->previous;
  if (bins_[bin] == nullptr) filled_[bin / 64] &= ~(std::uint64_t{1} << (bin % 64));
}

}  // namespace kvcore
