#include "kernels/paths.hpp"

#include "containers/fail.hpp"

namespace kvcore::kernels {

bool is_supported(Path path) noexcept {
#if defined(__x86_64__)
  // These also ask whether the OS saves the registers. Every CPU with AVX2 has F16C.
  if (path == Path::kAvx2) {
    return __builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0;
  }
  if (path == Path::kAvx512) {
    return __builtin_cpu_supports("avx512f") != 0 && __builtin_cpu_supports("avx512bw") != 0;
  }
#elif defined(__aarch64__)
  if (path == Path::kNeon) return true;
#endif
  return path == Path::kBest || path == Path::kPortable;
}

const PathKernels& kernels_for(Path path, [[maybe_unused]] std::size_t dim) {
  if (!is_supported(path)) {
    const char* const x86 = path == Path::kAvx2 ? "AVX2" : "AVX-512";
    fail(ErrorKind::kArgument, "this CPU has no ", path == Path::kNeon ? "NEON" : x86,
         "; leave the path out to take the best that it has");
  }
#if defined(__x86_64__)
  if (path == Path::kAvx2) return kAvx2Kernels;
  if (path == Path::kAvx512) return kAvx512Kernels;
  if (path == Path::kBest && is_supported(Path::kAvx2)) {
    // Padding rows, such as those of 80 numbers, would cost more than the wider vectors gain.
    const bool pads = dim % kAvx512Kernels.step != 0;
    return is_supported(Path::kAvx512) && !pads ? kAvx512Kernels : kAvx2Kernels;
  }
#elif defined(__aarch64__)
  if (path != Path::kPortable) return kNeonKernels;
#endif
  return kPortableKernels;
}

}  // namespace kvcore::kernels
