// What a run tells: the first fault, or how often each hard case came up.
#pragma once

#include <cstdint>
#include <source_location>

namespace simulation {

// Prints the fault and the command that repeats it, and ends the process.
[[noreturn]] void fail(const char* fault,
                       std::source_location where = std::source_location::current());

inline void expect(bool holds, const char* fault,
                   std::source_location where = std::source_location::current()) {
  if (!holds) [[unlikely]]
    fail(fault, where);
}

// For a failure or a crash to print.
void set_reproduction(const char* program, std::uint64_t seed, std::uint32_t threads);

// clang-format off
#define SIMULATION_CASES(X) \
  X(operations) X(out_of_memory) X(did_without_memory) X(refused) X(no_room) X(heap_chunks) \
  X(audits) X(slots_verified) X(hit) X(hit_with_collisions) X(hit_past_media) X(hit_lossy) \
  X(hit_state) X(hit_slid_window) X(hit_whole_segment) X(cut_media) X(forked) X(resumed) \
  X(trimmed) X(forgot_history) X(discarded) X(copied_block) X(state_in_place) X(striped_row) \
  X(row_ran_ahead) X(voided_row) X(steps_out_of_order) X(aborted_after_running) \
  X(accepted_draft) X(rejected_draft) X(derived_slot) X(moved_slot) \
  X(moved_compressed_slot) X(boundary_row) X(demoted) X(promoted) X(prefetched) X(loaded) \
  X(replicated) X(erased) X(blocking_transfer) X(unfinished_block) X(quantized) \
  X(partly_failed) X(wholly_failed) X(load_cut_short) X(released_while_loading) X(cleared) \
  X(reset) X(dropped_scope) X(dropped_prefix) X(pinned) X(events) \
  X(event_overflow) X(own_row) X(own_slide) X(own_load_past_window) X(published_late) \
  X(rolled_back_in_place) X(got_stuck) X(own_state) X(shared) \
  X(share_kept) X(lookahead_slot) X(shifted_row) X(shifted_after_running) \
  X(crossed_chunk) X(hit_chunk_start) X(skipped_pages) X(copied_page) \
  X(compressed_token) X(hit_inside_block) X(hit_state_inside_block) X(drafted_slot) X(redrafted_slot) \
  /* The rest need the manager to themselves, or are too rare for a run that is not repeatable. */ \
  X(pruned_with_copies) X(renumbered) X(shrank_with_copies) X(grew) X(compacted) \
  X(restarted) X(restored) X(discovered) X(pin_expired) X(transfer_withheld) \
  X(resumed_by_truncate) X(computed_across_reset) X(mirror_agreed) \
  X(hit_early) X(took_back) X(restarted_reader) X(own_load_failed) X(outlived_invalid_hit) \
  X(shared_from_follower) X(imported) X(import_cut_short) X(import_given_up) \
  X(overlapped) X(overlap_arrived) X(overlap_lost) X(overlap_given_up) X(committed_too_early) \
  X(scorer_threw) X(moved_lossy_slot) X(over_pin_budget) X(took_back_state) X(share_lost) \
  X(striped_pages)
// clang-format on

struct Counts {
#define X(name) std::uint64_t name = 0;
  SIMULATION_CASES(X)
#undef X

  void operator+=(const Counts& other) noexcept;
  // Returns whether every case came up that can.
  bool print(bool is_threaded) const;
};

}  // namespace simulation
