// The cost of a request and of a decode step in the C++ core, to compare two builds by.
//
//   c++ -O2 -std=c++20 -Icsrc/include bench/instructions.cpp BUILD/libkvcore.a -o cost
//   valgrind --tool=callgrind --toggle-collect='measured*' ./cost request 12000
//
// `request N` admits, computes and releases prompts of N tokens in a full pool; half of each is
// shared with an earlier one. `decode N` runs steps of N sequences, with their tables. It prints
// the microseconds of one, and callgrind counts the instructions of all kRounds.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <kvcore/manager.hpp>
#include <string>
#include <vector>

using kvcore::Field;
using kvcore::Token;

constexpr int kRounds = 2000;

extern "C" [[gnu::noinline]] double measured(const std::function<void()>& round) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kRounds; ++i) round();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return time.count() / kRounds;
}

double request(std::int32_t length) {
  kvcore::BlockManager manager({.num_blocks = 8 * static_cast<std::uint32_t>(length)});
  const kvcore::StepId step = manager.step();
  std::vector<Token> prompt(length, 1);
  Token number = 0;
  const auto serve = [&] {
    prompt[length / 2] = ++number;
    prompt[0] = number / 4;
    const kvcore::SequenceId seq = manager.admit(prompt);
    const auto count = static_cast<std::int32_t>(manager.progress(seq).pending);
    if (manager.add(step, {&seq, 1}, {&count, 1}) > 0) std::abort();
    manager.commit(step, {});
    manager.release(seq);
  };
  for (int i = 0; i < 500; ++i) serve();
  return measured(serve);
}

double decode(std::size_t rows) {
  constexpr std::size_t kWidth = 256;
  kvcore::BlockManager manager({.num_blocks = static_cast<std::uint32_t>(rows * kWidth)});
  const kvcore::StepId step = manager.step();
  const std::vector<Token> sampled(rows, 7);
  std::vector<kvcore::SequenceId> seqs;
  std::vector<std::int32_t> counts;
  for (Token row = 0; seqs.size() < rows; ++row) {
    seqs.push_back(manager.admit(std::vector<Token>(counts.emplace_back(2000 + (row % 16)), row)));
  }
  std::vector<std::int32_t> memory(kvcore::kFieldCount * rows * kWidth);
  kvcore::TableBuffers buffers{.block_table_id = 1};
  for (const Field field : {Field::kInputIds, Field::kPositions, Field::kSlotMapping,
                            Field::kSeqLens, Field::kBlockTable}) {
    buffers[field] = {.data = &memory[static_cast<std::size_t>(field) * rows * kWidth],
                      .rows = rows};
  }
  buffers[Field::kBlockTable].columns = kWidth;
  buffers[Field::kBlockTable].row_stride = 4 * kWidth;
  const kvcore::Sampled tokens{.tokens = sampled.data(), .rows = rows, .columns = 1, .given = true};
  if (manager.add(step, seqs, counts) > 0) std::abort();
  manager.commit(step, tokens);
  return measured([&] {
    const std::int32_t one = 1;
    if (manager.add(step, seqs, {&one, 1}) > 0) std::abort();
    manager.write_tables(step, buffers);
    manager.commit(step, tokens);
  });
}

int main(int count, char** words) {
  if (count != 3) return std::fputs("usage: cost request|decode N\n", stderr), 2;
  const int size = std::stoi(words[2]);
  std::printf("%.3f\n", words[1] == std::string("request") ? request(size) : decode(size));
}
