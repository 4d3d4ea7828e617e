// Encodes and decodes one kind of plane, and spares the kernels every irregular case: rows that are
// no whole number of steps, numbers that are not finite, and unwritten slots.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/format.hpp"
#include "kernels/paths.hpp"

namespace kvcore::kernels {

class PlaneCoder {
 public:
  // Allocates all that the other calls need. With `streams` they write around the cache where they
  // can.
  PlaneCoder(const BlockShape& shape, Codec codec, Group group, Path path, bool streams);

  [[nodiscard]] const PlaneFormat& format() const noexcept { return format_; }

  // `plane.tokens` counts the written slots. `ahead` is the next call's input.
  void encode(const Plane& plane, std::byte* record, Prefetcher ahead) noexcept;
  void decode(const std::byte* record, const Plane& plane, Prefetcher ahead) noexcept;

  // The written slots, which a plane of values records.
  [[nodiscard]] std::size_t filled(const std::byte* record) const noexcept;

 private:
  [[nodiscard]] bool pads() const noexcept { return padded_dim_ != shape_.head_dim; }
  PlaneJob direct_job(const Plane& plane, std::byte* codes, Prefetcher ahead) noexcept;
  PlaneJob staged_job(std::size_t tokens, Prefetcher ahead) noexcept;
  void stage(const Plane& plane, const Plane& staged) const noexcept;

  // Runs `copy(in_record, in_scratch, size)` on the bounds of the written slots.
  template <class Byte, class Copy>
  void for_each_bounds(Byte* record, std::size_t tokens, Copy copy) noexcept;

  BlockShape shape_;
  PlaneFormat format_;
  PlaneKernels kernels_;
  bool streams_;
  std::size_t padded_dim_;
  std::size_t room_;  // groups, in each array of bounds or scales
  std::unique_ptr<std::byte[]> memory_;
  std::byte* bounds_;
  float* scales_;
  std::byte* staged_data_;
  std::byte* staged_codes_;
};

}  // namespace kvcore::kernels
