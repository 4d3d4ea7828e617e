// Where a Heap's memory comes from, and how much of it there is. Only heap.cpp may include this,
// since the simulation compiles that file again with tiny chunks.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace kvcore::chunks {

// A huge page where pages have 4 KiB, and a multiple of every other size of page.
inline constexpr std::size_t kBytes = std::size_t{1} << 21U;

// For a cache of `bytes`; none unless it would fill one. The gaps in a huge page cannot go back to
// the system, and there are few only while the heap is short of room. So a small cache gets just
// enough to seldom need malloc, and a large one keeps only half of its bytes here.
inline std::uint64_t most_for(std::uint64_t bytes) noexcept {
  const std::uint64_t full = bytes / kBytes;
  return full == 0 ? 0 : std::min(2 + full + (full / 4), 6 + (full / 2));
}

// Aligned to its size, or null. Without huge pages it has small ones, and serves as well.
inline void* take() noexcept {
  void* const mapped =
      mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t before = kBytes - (reinterpret_cast<std::uintptr_t>(mapped) % kBytes);
  char* const start = static_cast<char*>(mapped) + before;
  munmap(mapped, before);
  if (before < kBytes) munmap(start + kBytes, kBytes - before);
#ifdef MADV_HUGEPAGE
  madvise(start, kBytes, MADV_HUGEPAGE);
#endif
  return start;
}

inline void give_back(void* chunk) noexcept { munmap(chunk, kBytes); }

}  // namespace kvcore::chunks
