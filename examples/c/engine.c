// An engine's loop in C. The "KV" of a token is the token itself, and the "model" reads a row's
// whole context from the pool and predicts its sum, so a wrong slot gives a wrong token.
#include <kvcore/kvcore.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCKS = 8, BLOCK_SIZE = 4, SEQS = 3, PROMPT = 10, LENGTH = 24, CHUNK = 8 };

static kvcore_error error;
static int32_t pool[BLOCKS * BLOCK_SIZE];

static void must(kvcore_status status) {
  if (status == KVCORE_OK) return;
  fprintf(stderr, "kvcore: %s\n", error.message);
  exit(1);
}

static kvcore_progress progress(kvcore_manager* manager, kvcore_sequence seq) {
  kvcore_progress now = {.struct_size = sizeof now};
  must(kvcore_get_progress(manager, seq, &now, &error));
  return now;
}

// The buffers have a fixed size, as CUDA graphs need. Without forks, no step has `copies`.
static void forward(kvcore_manager* manager, kvcore_step step, int32_t sampled[SEQS]) {
  int32_t ids[SEQS * CHUNK], slots[SEQS * CHUNK], lens[SEQS], table[SEQS][BLOCKS];
  const kvcore_tables tables = {
      .struct_size = sizeof tables,
      .input_ids = {.data = ids, .item_size = 4, .rows = SEQS * CHUNK},
      .slot_mapping = {.data = slots, .item_size = 4, .rows = SEQS * CHUNK},
      .seq_lens = {.data = lens, .item_size = 4, .rows = SEQS},
      .block_table = {.data = table, .item_size = 4, .rows = SEQS, .columns = BLOCKS}};
  must(kvcore_step_tables(manager, step, &tables, &error));
  for (int i = 0; i < SEQS * CHUNK && slots[i] >= 0; ++i) pool[slots[i]] = ids[i];
  for (int row = 0; row < SEQS; ++row) {
    int32_t sum = 0;
    for (int i = 0; i < lens[row]; ++i)
      sum += pool[table[row][i / BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE];
    sampled[row] = sum % 1000;
  }
}

static void check_answer(kvcore_manager* manager, kvcore_sequence seq) {
  int32_t tokens[LENGTH], sum = 0;
  size_t count;
  must(kvcore_get_tokens(manager, seq, tokens, LENGTH, &count, &error));
  for (size_t i = 0; i < count; sum += tokens[i++]) {
    if (i >= PROMPT && tokens[i] != sum % 1000) abort();
  }
}

int main(void) {
  const kvcore_options options = {
      .struct_size = sizeof options, .num_blocks = BLOCKS, .block_size = BLOCK_SIZE};
  kvcore_manager* manager;
  kvcore_step step;
  must(kvcore_manager_create(&options, &manager, &error));
  must(kvcore_step_create(manager, &step, &error));

  kvcore_sequence live[SEQS];  // newest first, so the victims of each are those before it
  size_t num_live = SEQS;
  for (int32_t i = 0; i < SEQS; ++i) {
    const int32_t prompt[PROMPT] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10 + i};
    must(kvcore_admit(manager, prompt, PROMPT, NULL, &live[i], &error));
  }

  while (num_live > 0) {
    size_t num_rows = 0;
    for (size_t i = num_live; i-- > 0; ++num_rows) {
      uint32_t gained;
      must(kvcore_resume(manager, live[i], &gained, &error));
      const uint32_t pending = progress(manager, live[i]).pending;
      const int32_t count = pending < CHUNK ? (int32_t)pending : CHUNK;
      const kvcore_rows rows = {.struct_size = sizeof rows,
                                .seqs = &live[i],
                                .num_seqs = 1,
                                .counts = &count,
                                .num_counts = 1,
                                .victims = live,
                                .num_victims = i};
      uint64_t missing;
      must(kvcore_step_add(manager, step, &rows, &missing, &error));
      if (missing > 0) break;  // the rest wait
    }
    int32_t sampled[SEQS];
    forward(manager, step, sampled);
    must(kvcore_step_commit(manager, step, sampled, num_rows, 1, &error));
    while (num_live > 0 && progress(manager, live[num_live - 1]).length == LENGTH) {
      check_answer(manager, live[--num_live]);
      must(kvcore_release(manager, live[num_live], &error));
    }
  }

  kvcore_stats stats = {.struct_size = sizeof stats};
  must(kvcore_get_stats(manager, &stats, &error));
  printf("%d right answers; %d blocks trimmed, %d tokens resumed\n", SEQS,
         (int)stats.trimmed_blocks, (int)stats.resumed_tokens);
  kvcore_manager_destroy(manager);
  return 0;
}
