// Turns keys while it copies them, written once for every instruction set; see numbers.hpp for how
// it is compiled.
#pragma once

#include "kernels/numbers.hpp"
#include "kernels/paths.hpp"

namespace kvcore::kernels {

template <class Isa, Dtype kDtype, bool kInterleaved>
class Rotator : Numbers<Isa> {
  using Base = Numbers<Isa>;
  using Base::kLanes, Base::kStep;
  using typename Base::Floats, typename Base::Pair;

  static constexpr std::size_t kItem = item_size(kDtype);
  static constexpr std::size_t kStepSize = kStep * kItem;

 public:
  template <bool kStream>
  [[gnu::flatten]] static void rotate(const RotateJob& given) {
    RotateJob job = given;  // or every store of bytes would force its fields to be reloaded
    const Plane& plane = job.target;
    const bool by_head = plane.is_by_head();
    const std::size_t outers = by_head ? plane.heads : plane.tokens;
    const std::size_t inners = by_head ? plane.tokens : plane.heads;
    for (std::size_t outer = 0; outer < outers; ++outer) {
      for (std::size_t inner = 0; inner < inners; ++inner) {
        const std::ptrdiff_t at = by_head ? plane.offset(inner, outer) : plane.offset(outer, inner);
        job.ahead.advance(plane.dim * kItem);
        rotate_row<kStream>(job, job.source + at, plane.data + at);
      }
    }
  }

 private:
  template <bool kStream>
  static void rotate_row(const RotateJob& job, const std::byte* source, std::byte* target) {
    const std::size_t size = job.width * kItem;
    const std::size_t partner = kInterleaved ? 0 : size;
    std::size_t at = 0;
    for (; at + kStepSize <= size; at += kStepSize) {
      step<kStream>(job, at / kItem, source + at, target + at, partner);
    }
    if (at < size) {
      Pair padded[2]{};  // NOLINT(*-avoid-c-arrays): no standard function may be compiled here
      auto* bytes = reinterpret_cast<std::byte*>(padded);
      std::memcpy(bytes, source + at, size - at);
      std::memcpy(bytes + kStepSize, source + at + partner, size - at);
      step<false>(job, at / kItem, bytes, bytes, kStepSize);
      std::memcpy(target + at, bytes, size - at);
      if constexpr (!kInterleaved) std::memcpy(target + at + partner, bytes + kStepSize, size - at);
    }
    const std::size_t end = job.target.dim * kItem;
    for (at = size + partner; at + sizeof(Floats) <= end; at += sizeof(Floats)) {
      Base::template write<kStream>(target + at, Base::template read<Floats>(source + at));
    }
    if (at < end) std::memmove(target + at, source + at, end - at);
  }

  // It reads all before it writes, so the target may be the source.
  template <bool kStream>
  static void step(const RotateJob& job, std::size_t first, const std::byte* source,
                   std::byte* target, [[maybe_unused]] std::size_t partner) {
    const Pair cos = Base::floats_at(job.cosines + first);
    const Pair sin = Base::floats_at(job.sines + first);
    const Pair x = Base::template load<kDtype>(source);
    Pair y;
    if constexpr (kInterleaved) {
      constexpr auto kAll = std::make_index_sequence<kLanes>();
      y = {swap_neighbours(x.low, kAll), swap_neighbours(x.high, kAll)};
    } else {
      y = Base::template load<kDtype>(source + partner);
    }
    Base::template store<kDtype, kStream>(target, x * cos - y * sin);
    if constexpr (!kInterleaved) {
      Base::template store<kDtype, kStream>(target + partner, y * cos + x * sin);
    }
  }

  template <std::size_t... kLane>
  static Floats swap_neighbours(Floats x, std::index_sequence<kLane...> /*lanes*/) {
    return __builtin_shufflevector(x, x, (kLane ^ 1U)...);
  }
};

template <class Isa>
class RotatorsOf {
  template <Dtype kDtype, bool kInterleaved>
  static RotateKernels select() {
    using Kernels = Rotator<Isa, kDtype, kInterleaved>;
    return {Kernels::template rotate<false>, Kernels::template rotate<Isa::kStreams>};
  }

  template <Dtype kDtype>
  static RotateKernels select(bool interleaved) {
    return interleaved ? select<kDtype, true>() : select<kDtype, false>();
  }

 public:
  static RotateKernels select_rotation(Dtype dtype, bool interleaved) {
    if (dtype == Dtype::kFloat16) return select<Dtype::kFloat16>(interleaved);
    return dtype == Dtype::kBfloat16 ? select<Dtype::kBfloat16>(interleaved)
                                     : select<Dtype::kFloat32>(interleaved);
  }
};

}  // namespace kvcore::kernels
