#pragma once

#include <cstdint>
#include <vector>

#include "index/eviction_policy.hpp"
#include "index/ghosts.hpp"
#include "index/lru_guard.hpp"
#include "index/reuse_model.hpp"
#include "index/wait_log.hpp"

namespace kvcore {

// The workload-aware policy. Each release starts a wait for each role of its blocks, and a prompt
// that goes through those blocks, cached or evicted, ends it and continues its session. The model
// learns from the waits and gives each its worth, and the guard decides whether that counts.
//
// All tiers count as one cache: what a model of the device alone would gain there can cost the
// whole more. With layer groups, a conversation's blocks are of use only with the windows and
// states at its end, so they share the room that those take.
class Adaptive final : public EvictionPolicy {
 public:
  Adaptive(const Pool<Run>& runs, const TreeOptions& options);

  [[nodiscard]] bool learns() const noexcept override { return true; }
  [[nodiscard]] bool is_active() const noexcept override { return guard_.trusts_model(); }
  [[nodiscard]] std::uint32_t classify(const Run& run) const noexcept override;
  void prefetch(const Notes& notes) const noexcept override;
  Usage admit(RunId last, std::uint32_t hit, Key key, std::uint32_t blocks,
              std::uint32_t kind) noexcept override;
  void release(const Run& run, const Usage& usage, std::uint32_t end) noexcept override;
  void evict(const Run& run, std::uint32_t from, Sum sum_before,
             std::uint64_t id) noexcept override;
  [[nodiscard]] bool believes_over() const noexcept override { return back_ < 1 + (over_ / 4); }
  void resize(std::uint64_t device_blocks) noexcept override {
    capacity_ = static_cast<double>(device_blocks + lower_blocks_) / block_units_;
  }

 private:
  // The blocks of one wait that a prompt asks for.
  struct Reuse {
    WaitId wait = 0;
    std::uint32_t blocks = 0;
    std::uint32_t cached = 0;
    std::uint32_t hits = 0;
  };

  void end_bin(WaitId id, std::uint32_t bin) noexcept;
  [[nodiscard]] History continue_session(WaitId previous, std::uint32_t position) noexcept;
  void note(const Reuse& reuse) noexcept;
  void end_wait(const Reuse& reuse, Matched matched) noexcept;
  void leave_behind(WaitId id, Matched matched) noexcept;
  void begin_wait(const Run& run, Role role, const Usage& usage, std::uint32_t end) noexcept;
  void withdraw(WaitId id, std::uint32_t blocks) noexcept;
  void uncache(Wait& wait, std::uint32_t blocks) noexcept;

  const Pool<Run>& runs_;
  std::uint32_t block_size_;
  std::uint32_t block_units_;  // of one block in all the full groups
  std::uint64_t lower_blocks_;
  double capacity_;    // in blocks of all the full groups
  double cached_ = 0;  // the room that the waits take in the real cache
  // Sessions that have lately said that they were over, and those of them that came back.
  float over_ = 0;
  float back_ = 0;
  WaitLog waits_;
  Ghosts ghosts_;
  ReuseModel model_;
  LruGuard guard_;
  WorthByAge typical_{};       // for a run that was let go without a release, as by a preemption
  std::vector<Reuse> reuses_;  // of the prompt that is being admitted
};

}  // namespace kvcore
