// Allocations that are counted, and that fail on request. All of it is per thread.
#pragma once

#include <cstdint>

namespace simulation {

// While it lives the `nth` allocation fails, unless that is 0. If it `lasts`, so do all later ones.
class Shortage {
 public:
  Shortage(std::uint32_t nth, bool lasts) noexcept;
  ~Shortage();
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
};

std::uint64_t failed_allocations() noexcept;
std::int64_t live_allocations() noexcept;  // those made, less those freed

}  // namespace simulation
