// What each instruction set provides, and the choice among them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/format.hpp"
#include "kernels/prefetcher.hpp"
#include "kernels/streaming.hpp"
#include "kvcore/kernels.hpp"

namespace kvcore::kernels {

// One layer's keys or values in one block, unquantized: a row of `dim` numbers for each token and
// head.
struct Plane {
  std::byte* data;
  std::ptrdiff_t token_stride;
  std::ptrdiff_t head_stride;
  std::size_t tokens;
  std::size_t heads;
  std::size_t dim;

  [[nodiscard]] std::ptrdiff_t offset(std::size_t token, std::size_t head) const noexcept {
    return static_cast<std::ptrdiff_t>(token) * token_stride +
           static_cast<std::ptrdiff_t>(head) * head_stride;
  }

  [[nodiscard]] std::size_t groups(Group group) const noexcept {
    return heads * (group == Group::kChannel ? dim : tokens);
  }

  // Whether every row starts where it can be streamed to.
  [[nodiscard]] bool is_aligned() const noexcept {
    const auto strides = static_cast<std::uintptr_t>(token_stride | head_stride);
    return (reinterpret_cast<std::uintptr_t>(data) | strides) % kStreamAlignment == 0;
  }

  // Whether a head's tokens lie closer together than a token's heads.
  [[nodiscard]] bool is_by_head() const noexcept { return heads > 1 && head_stride > token_stride; }
};

// No number beyond this magnitude reaches a kernel's arithmetic, so top - bottom is finite.
inline constexpr float kLargest = 0x1p126F;

// A kernel's arguments. The plane's `dim` is a multiple of the path's `step`.
struct PlaneJob {
  Plane plane;
  std::byte* codes;
  // One for each group, and room up to the next multiple of `step`, in which `tops` and `bottoms`
  // hold zeros. The encoder writes those two and the decoder reads them; the floats are scratch.
  std::byte* tops;
  std::byte* bottoms;
  float* scales;
  float* bases;
  Prefetcher ahead;  // the next job's input
};

struct PlaneKernels {
  // Returns false, and writes no code, if a number is NaN or beyond kLargest.
  bool (*encode)(const PlaneJob&);
  // Writes around the cache, to codes at a multiple of kStreamAlignment.
  bool (*encode_streaming)(const PlaneJob&);
  void (*decode)(const PlaneJob&);
  // Writes around the cache, to a plane that is_aligned().
  void (*decode_streaming)(const PlaneJob&);
};

// Keys that all turn by the same angles.
struct RotateJob {
  Plane target;
  const std::byte* source;  // with the target's strides; it may be the target
  // The numbers of a row that have an angle each: the first of every pair, whose second follows
  // `width` later; or if the pairs are interleaved, both, with the second's sine negated.
  std::size_t width;
  // These have room up to the next multiple of `step`.
  const float* cosines;
  const float* sines;
  Prefetcher ahead;
};

struct RotateKernels {
  void (*rotate)(const RotateJob&);
  // Writes around the cache. The plane is_aligned(), and so is `width`.
  void (*rotate_streaming)(const RotateJob&);
};

inline constexpr std::size_t kWidestStep = 32;

struct PathKernels {
  std::size_t step;  // numbers handled at once
  PlaneKernels (*select)(Dtype, Code, Group);
  RotateKernels (*select_rotation)(Dtype, bool interleaved);
  // Casts `step` floats to fp8.
  void (*cast)(const float* values, std::byte* out);
};

extern const PathKernels kPortableKernels;
#if defined(__x86_64__)
extern const PathKernels kAvx2Kernels;
extern const PathKernels kAvx512Kernels;
#elif defined(__aarch64__)
extern const PathKernels kNeonKernels;
#endif

// Throws if this CPU lacks the path. For kBest, `dim` is the length of the rows to be worked on.
const PathKernels& kernels_for(Path path, std::size_t dim = 0);

}  // namespace kvcore::kernels
