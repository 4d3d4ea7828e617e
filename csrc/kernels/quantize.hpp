// The kernels, written once for every instruction set; see numbers.hpp for how they are compiled.
//
// Every path does the same IEEE operations on each number, which is why they agree to the bit. The
// build turns off the contraction of a multiply and an add, which only some paths could do.
#pragma once

#include "kernels/bounds.hpp"
#include "kernels/numbers.hpp"
#include "kernels/paths.hpp"
#include "kernels/rotate.hpp"

namespace kvcore::kernels {

template <class Isa, Dtype kDtype, Code kCode, Group kGroup>
class Quantizer : Numbers<Isa> {
  using Base = Numbers<Isa>;
  using Base::kStep, Base::splat;
  using typename Base::Floats, typename Base::Ints, typename Base::Pair, typename Base::Shorts;

  static constexpr std::size_t kItem = item_size(kDtype);

  static constexpr bool kHasBottom = kCode == Code::kInt4;
  static constexpr float kTopCode = kCode == Code::kFp8 ? 448 : kCode == Code::kInt8 ? 127 : 15;
  // fp8 takes the most arithmetic, and Numbers::spread() saves it some.
  static constexpr bool kSpreads = kCode == Code::kFp8 && kDtype == Dtype::kBfloat16 &&
                                   requires(Shorts x) { Isa::high_bytes(x); };
  // Keeps scales, and all that is multiplied by them, finite and normal.
  static constexpr float kLeastSpan = 0x1p-100F;

 public:
  template <bool kStream>
  [[gnu::flatten]] static bool encode(const PlaneJob& given) {
    PlaneJob job = given;  // or every store of bytes would force its fields to be reloaded
    Bounds<Isa, kDtype, kHasBottom>::find(job, kGroup);
    if (!compute_scales<true>(job)) return false;

    if (job.plane.dim % (2 * kStep) == 0) {
      encode_rows<2, kStream>(job);
    } else {
      encode_rows<1, kStream && code_bytes(kCode, kStep) >= kStreamAlignment>(job);
    }
    return true;
  }

  template <bool kStream>
  [[gnu::flatten]] static void decode(const PlaneJob& given) {
    PlaneJob job = given;
    compute_scales<false>(job);
    const Plane& plane = job.plane;
    const std::size_t row_size = code_bytes(kCode, plane.dim);
    const bool by_head = plane.is_by_head();
    for_each_row(plane, by_head, [&](std::byte* data, std::size_t row, std::size_t head) {
      job.ahead.advance(2 * row_size);  // twice the pace, so that the bounds are fetched too
      const RowNumbers scales(job.scales, row, head * plane.dim);
      const RowNumbers bases(job.bases, row, head * plane.dim);
      const std::byte* codes = job.codes + row * row_size;
      for (std::size_t at = 0; at < plane.dim; at += kStep, codes += code_bytes(kCode, kStep)) {
        Pair x = Base::template load_codes<kCode>(codes) * scales[at];
        if constexpr (kHasBottom) x = x + bases[at];
        Base::template store<kDtype, kStream>(data + at * kItem, x);
      }
    });
  }

 private:
  // The scales, or the bases, of each step of one row.
  class RowNumbers {
   public:
    RowNumbers(const float* all, std::size_t row, std::size_t channel)
        : channels_(all + channel), token_(kGroup == Group::kToken ? splat(all[row]) : Floats{}) {}

    Pair operator[](std::size_t at) const {
      if constexpr (kGroup == Group::kToken) return {token_, token_};
      return Base::floats_at(channels_ + at);
    }

   private:
    const float* channels_;
    Floats token_;
  };

  static Shorts to_codes(const std::byte* data, Pair scale, Pair base) {
    if constexpr (kSpreads) {
      const auto x = Base::template read<Shorts>(data);
      return Base::to_fp8(Base::spread(x & 0x7fff) * scale, x);
    } else {
      const Pair x = Base::template load<kDtype>(data);
      return Base::template to_codes<kCode>((kHasBottom ? x - base : x) * scale);
    }
  }

  // By token, as the codes lie.
  template <std::size_t kSteps, bool kStream>
  static void encode_rows(PlaneJob& job) {
    const std::size_t dim = job.plane.dim;
    std::byte* codes = job.codes;
    for_each_row(job.plane, false, [&](const std::byte* data, std::size_t row, std::size_t head) {
      job.ahead.advance(dim * kItem);
      const RowNumbers scales(job.scales, row, head * dim);
      const RowNumbers bases(job.bases, row, head * dim);
      const auto code = [&](std::size_t at) {
        return to_codes(data + at * kItem, scales[at], bases[at]);
      };
      std::size_t at = 0;
      do {  // GCC would make the constants anew for each row of a loop that may be empty
        const Shorts first = code(at);
        if constexpr (kSteps == 2) {
          Base::template store_codes<kCode, kStream, kSpreads>(codes, first, code(at + kStep));
        } else {
          Base::template store_codes<kCode, kStream, kSpreads>(codes, first);
        }
        codes += code_bytes(kCode, kSteps * kStep);
        at += kSteps * kStep;
      } while (at < dim);
    });
  }

  template <bool kEncode>
  static Pair load_bounds(const std::byte* bounds) {
    // A channel's scale must be in the lane of its numbers.
    if constexpr (kEncode && kSpreads && kGroup == Group::kChannel) {
      return Base::spread(Base::template read<Shorts>(bounds));
    }
    return Base::template load<kDtype>(bounds);
  }

  template <bool kEncode>
  static Floats scale_of(Floats span) {
    constexpr float kLoaded = kCode == Code::kFp8 ? kTopCode / Base::kFp8Shortfall : kTopCode;
    span = Base::max(span, splat(kLeastSpan));
    return kEncode ? kTopCode / span : span / kLoaded;
  }

  // Returns whether all bounds are within kLargest.
  template <bool kEncode>
  static bool compute_scales(const PlaneJob& job) {
    const std::size_t groups = job.plane.groups(kGroup);
    Ints largest{};
    for (std::size_t i = 0; i < groups; i += kStep) {
      const auto bound = [&](const std::byte* bounds) {
        const Pair x = load_bounds<kEncode>(bounds + i * kItem);
        const Pair size = Base::magnitudes(x);
        largest = Base::max(largest, Base::max(Base::bits(size.low), Base::bits(size.high)));
        return x;
      };
      Pair span = bound(job.tops);
      if constexpr (kHasBottom) {
        const Pair bottom = bound(job.bottoms);
        Base::store_floats(job.bases + i, bottom);
        span = span - bottom;
      }
      Base::store_floats(job.scales + i,
                         {scale_of<kEncode>(span.low), scale_of<kEncode>(span.high)});
    }
    return Isa::highest(largest) <= __builtin_bit_cast(std::int32_t, kLargest);
  }
};

template <class Isa>
class PathOf {
  template <Dtype kDtype, Code kCode, Group kGroup>
  static PlaneKernels select() {
    using Kernels = Quantizer<Isa, kDtype, kCode, kGroup>;
    return {Kernels::template encode<false>, Kernels::template encode<Isa::kStreams>,
            Kernels::template decode<false>, Kernels::template decode<Isa::kStreams>};
  }

  template <Dtype kDtype, Code kCode>
  static PlaneKernels select(Group group) {
    return group == Group::kChannel ? select<kDtype, kCode, Group::kChannel>()
                                    : select<kDtype, kCode, Group::kToken>();
  }

  template <Dtype kDtype>
  static PlaneKernels select(Code code, Group group) {
    if (code == Code::kFp8) return select<kDtype, Code::kFp8>(group);
    return code == Code::kInt8 ? select<kDtype, Code::kInt8>(group)
                               : select<kDtype, Code::kInt4>(group);
  }

  static PlaneKernels select_plane(Dtype dtype, Code code, Group group) {
    if (dtype == Dtype::kFloat16) return select<Dtype::kFloat16>(code, group);
    return dtype == Dtype::kBfloat16 ? select<Dtype::kBfloat16>(code, group)
                                     : select<Dtype::kFloat32>(code, group);
  }

  static void cast(const float* values, std::byte* out) {
    using Base = Numbers<Isa>;
    const auto x = Base::floats_at(values);
    Base::template store_codes<Code::kFp8, false, false>(out,
                                                         Base::template to_codes<Code::kFp8>(x));
  }

 public:
  static constexpr PathKernels kKernels = {Numbers<Isa>::kStep, select_plane,
                                           RotatorsOf<Isa>::select_rotation, cast};
};

}  // namespace kvcore::kernels
