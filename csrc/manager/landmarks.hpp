#pragma once

#include <array>
#include <cstdint>

#include "manager/block_table.hpp"
#include "manager/token_list.hpp"

namespace kvcore {

// The lengths at which later prompts are likely to leave one sequence's path. A hit can end only
// where the windows and the states are cached, so the sequence keeps them there:
//   where it left the paths of the tree
//   at the end of the range that it gave the highest priority
//   a little before the end of its latest turn, since chat templates rewrite their last tokens
//   at the end of that turn, without and with its last token, until the answer has gone further
//   at the last whole block of its answer
//
// A turn supersedes what the turns before it kept on its path, back to where other prompts have
// left that path. And a turn's own start tells which end the next turn will need: one that follows
// an answer makes the landmark before its end minor, and one that has rewritten a prompt's end
// makes its answer so. All this only guides eviction, so it may be wrong about the tree without
// harm.
class Landmarks {
 public:
  // How many tokens at the end of a prompt the next turn may have in another form.
  static constexpr std::uint32_t kRewritten = 16;

  // The landmark a little before the end of a turn that ends after so many tokens.
  [[nodiscard]] static std::uint32_t before_end(const BlockPool& pool,
                                                std::uint32_t length) noexcept;

  // The sequence has moved to cached blocks.
  void note_hit(const BlockPool& pool, const Tree::Found& hit) noexcept;
  // It has given up what followed so many tokens, and so leaves its own path there.
  void note_return(const BlockPool& pool, std::uint32_t tokens) noexcept;
  void note_dearest(const BlockPool& pool, std::uint32_t tokens) noexcept;
  // It has a prompt, or has gained a turn, and its first `had` tokens are from earlier turns.
  void note_turn(const BlockPool& pool, std::uint32_t had, const TokenList& tokens) noexcept;

  [[nodiscard]] bool is_rewritten() const noexcept { return habit_ == Habit::kRewrites; }
  // Is a lane's state after so many of these tokens worth caching?
  [[nodiscard]] bool has(const BlockPool& pool, const Lane& lane, std::uint32_t length,
                         const TokenList& tokens) const noexcept;

  // The next length after this one that has() may accept.
  [[nodiscard]] std::uint32_t next_stop(const BlockPool& pool, const Lane& lane,
                                        std::uint32_t length,
                                        const TokenList& tokens) const noexcept;

  // A window, its sinks or a state has given the tree its positions from `from` on, and with them
  // the KV of the sequence's first `length` tokens.
  void note_published(BlockPool& pool, const Lane& lane, const BlockTable& table,
                      const TokenList& tokens, std::uint32_t from, std::uint32_t length);
  // Makes what a lane keeps before the turn's end the most recently used, since nobody holds it.
  void refresh(BlockPool& pool, const Lane& lane) const noexcept;

 private:
  enum class Habit : std::uint8_t { kUnknown, kAppends, kRewrites };

  // `known` is how many tokens of the prompt the tree has a path for.
  [[nodiscard]] static Habit habit_of(const BlockPool& pool, const Tree::Found& hit,
                                      std::uint32_t known) noexcept;
  [[nodiscard]] bool is_minor(const Lane& lane, std::uint32_t length) const noexcept;
  [[nodiscard]] std::array<std::uint32_t, 3> lasting() const noexcept {
    return {branch_, dearest_, before_end_};
  }
  [[nodiscard]] std::array<std::uint32_t, 5> all() const noexcept {
    return {branch_, dearest_, before_end_, ends_[0], ends_[1]};
  }
  [[nodiscard]] bool is_lasting(const BlockPool& pool, const Lane& lane,
                                std::uint32_t length) const noexcept;
  void supersede_turns(BlockPool& pool, const Lane& lane, RunId run,
                       const TokenList& tokens) const noexcept;
  void supersede_state(BlockPool& pool, const Lane& lane, RunId run) const noexcept;

  // Lengths in tokens. No KV is kept at 0.
  std::uint32_t branch_ = 0;
  std::uint32_t dearest_ = 0;
  std::uint32_t before_end_ = 0;
  std::array<std::uint32_t, 2> ends_{};
  std::uint32_t turn_start_ = 0;
  Habit habit_ = Habit::kUnknown;
  std::array<RunHandle, 2> kept_{};  // the runs that end at `before_end_`: of windows, of states
};

}  // namespace kvcore
