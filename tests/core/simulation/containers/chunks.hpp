// Stands in for csrc/containers/chunks.hpp, so that the simulation's tiny pools fill a Heap and
// overflow it. These chunks are counted and can fail, as all other allocations are.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace kvcore::chunks {

inline constexpr std::size_t kBytes = 1024;
inline std::uint64_t most = 0;  // for the managers that are made from now on
inline std::atomic<std::uint64_t> taken = 0;

inline std::uint64_t most_for(std::uint64_t /*bytes*/) noexcept { return most; }
inline void* take() noexcept {
  taken.fetch_add(1, std::memory_order_relaxed);
  return std::aligned_alloc(kBytes, kBytes);
}
inline void give_back(void* chunk) noexcept { std::free(chunk); }

}  // namespace kvcore::chunks
