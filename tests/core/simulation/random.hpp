// Seeded choices, and the hash that stands in for a model's arithmetic.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace simulation {

constexpr std::uint64_t mix(std::uint64_t a, std::uint64_t b) noexcept {
  std::uint64_t x = (a * 0x9E3779B97F4A7C15) + b + 1;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EB;
  return x ^ (x >> 31U);
}

// Not <random>, whose distributions differ between standard libraries.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t next() noexcept { return mix(seed_, ++drawn_); }
  std::uint32_t below(std::uint64_t bound) noexcept {
    return static_cast<std::uint32_t>(((next() >> 32U) * bound) >> 32U);
  }
  std::uint32_t between(std::uint32_t least, std::uint32_t most) noexcept {
    return least + below(std::uint64_t{most} - least + 1);
  }
  bool one_in(std::uint32_t count) noexcept { return below(count) == 0; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }
  template <class Range>
  auto& among(Range& values) {
    return values[below(std::size(values))];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

}  // namespace simulation
