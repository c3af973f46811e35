/* Goes on for two steps from the files that a workstation left, and leaves its own. */
#include "cases.h"
#include "driver.h"

enum { ROWS = 5, WIDTH = 299, SIZE = ROWS * WIDTH + ROWS, STEPS = 2 };

static uint64_t memory[4096];
static char file[CHECKPOINT_BYTES + 256];

int main(void) {
  uint16_t *weights = load("weights", 2 * SIZE), *grads = load("grads", 2 * SIZE * STEPS);
  tvmopt_tensor tensors[] = {{weights, NULL, ROWS, WIDTH}, {weights + ROWS * WIDTH, NULL, ROWS, 1}};
  tvmopt_list model = {tensors, 2, .max_grad_norm = 1};
  tvmopt_adamw_hyper hyper = TVMOPT_ADAMW_DEFAULTS;
  hyper.lr = 0.05;
  CHECK(tvmopt_adamw_bf16_stochastic_state_8bit_list_init(&model, memory, sizeof memory, &hyper));
  void *saved = load("checkpoint", CHECKPOINT_BYTES);
  CHECK(tvmopt_adamw_bf16_stochastic_state_8bit_list_load(&model, saved, CHECKPOINT_BYTES));
  for (int step = 0; step < STEPS; step++, grads += SIZE) {
    tensors[0].grad = grads, tensors[1].grad = grads + ROWS * WIDTH;
    CHECK(tvmopt_adamw_bf16_stochastic_state_8bit_list_step(&model, &hyper));
  }
  CHECK(tvmopt_adamw_bf16_stochastic_state_8bit_list_save(&model, file, sizeof file, 0));
  store("checkpoint", file, tvmopt_adamw_bf16_stochastic_state_8bit_list_checkpoint_bytes(&model));
  store("weights", weights, 2 * SIZE);
  return 0;
}
