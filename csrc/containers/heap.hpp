#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvcore {

// Memory for the tokens and block ids of one large cache, in chunks of one huge page each. Small
// pages take longer to touch for the first time than a whole request does otherwise, and malloc
// keeps returning them to the system. Unlike malloc, it can also give back the front of a piece.
//
// It has a limited number of chunks, and what it cannot serve is for malloc. It has no lock, and
// must outlive its pieces: no Buffer in it may leave the lock of the manager or the index.
class Heap {
 public:
  static constexpr std::uint32_t kAlignment = 8;
  static constexpr std::size_t kLeast = 32;  // bytes that are worth giving back

  // For a cache that has `bytes` when it is full.
  explicit Heap(std::uint64_t bytes) noexcept;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  [[nodiscard]] std::uint64_t chunks() const noexcept { return chunks_; }
  [[nodiscard]] static Heap& of(void* memory) noexcept;

  // Null if it has no room.
  [[nodiscard]] void* allocate(std::size_t bytes) noexcept;
  void free(void* memory) noexcept;
  // In place. Only growing can fail.
  [[nodiscard]] bool resize(void* memory, std::size_t bytes) noexcept;
  // Frees the first `bytes`, which are aligned and at least kLeast, and leave at least as many.
  // The piece then goes by the address after them.
  void free_front(void* memory, std::size_t bytes) noexcept;

 private:
  struct Chunk;
  struct Piece;
  static constexpr std::size_t kBins = 128;

  [[nodiscard]] Piece* find(std::uint32_t size) const noexcept;
  [[nodiscard]] Piece* grow() noexcept;
  void unmap(Piece* whole) noexcept;
  void keep(Piece* piece, std::uint32_t size) noexcept;
  void release(Piece* piece) noexcept;
  void link(Piece* gap) noexcept;
  void unlink(Piece* gap) noexcept;

  // The gaps by size, eight lists to a doubling, and a bit for each list that has any.
  std::array<Piece*, kBins> bins_{};
  std::array<std::uint64_t, kBins / 64> filled_{};
  Piece* spare_ = nullptr;  // an empty chunk, which is in no list
  std::uint64_t most_chunks_;
  std::uint64_t chunks_ = 0;
  std::uint64_t refused_ = 0;  // bytes, before the first chunk
};

}  // namespace kvcore
