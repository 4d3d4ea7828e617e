// A chat of three turns in C++. The "KV" of a token is the token itself, and the "model" reads the
// whole context from the pool and predicts its sum, so a wrong slot gives a wrong token.
#include <array>
#include <iostream>
#include <kvcore/manager.hpp>
#include <numeric>
#include <vector>

using kvcore::Field;
using kvcore::Token;

constexpr std::uint32_t kBlocks = 32;
constexpr std::uint32_t kBlockSize = 4;
std::array<Token, kBlocks * kBlockSize> pool;

// For a step of one row. Without forks, no step has copies.
Token forward(kvcore::BlockManager& manager, kvcore::StepId step) {
  const kvcore::StepShape shape = manager.shape(step);
  std::vector<std::int32_t> ids(shape.tokens), slots(shape.tokens), blocks(shape.blocks);
  std::int32_t length = 0;
  kvcore::TableBuffers buffers;
  buffers[Field::kInputIds] = {.data = ids.data(), .rows = ids.size()};
  buffers[Field::kSlotMapping] = {.data = slots.data(), .rows = slots.size()};
  buffers[Field::kIndices] = {.data = blocks.data(), .rows = blocks.size()};
  buffers[Field::kSeqLens] = {.data = &length, .rows = 1};
  manager.write_tables(step, buffers);

  for (std::size_t i = 0; i < ids.size(); ++i) pool[slots[i]] = ids[i];
  Token sum = 0;
  for (int i = 0; i < length; ++i)
    sum += pool[blocks[i / kBlockSize] * kBlockSize + i % kBlockSize];
  return sum % 1000;
}

int main() {
  kvcore::BlockManager manager({.num_blocks = kBlocks, .block_size = kBlockSize});
  const kvcore::StepId step = manager.step();
  std::vector<Token> chat;

  for (Token turn = 0; turn < 3; ++turn) {
    chat.insert(chat.end(), {100, 101, 102, turn});
    const kvcore::SequenceId seq = manager.admit(chat);
    std::cout << manager.progress(seq).computed << " of " << chat.size() << " tokens hit\n";
    for (int i = 0; i < 8; ++i) {
      const auto count = static_cast<std::int32_t>(manager.progress(seq).pending);
      if (manager.add(step, {&seq, 1}, {&count, 1}) > 0) return 1;  // blocks are missing
      const Token token = forward(manager, step);
      manager.commit(step, {.tokens = &token, .rows = 1, .columns = 1, .given = true});
      if (token != std::reduce(chat.begin(), chat.end()) % 1000) return 1;
      chat.push_back(token);
    }
    manager.release(seq);
  }
  return manager.stats().hit_tokens == 8 + 20 ? 0 : 1;
}
