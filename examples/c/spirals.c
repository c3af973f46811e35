/* Trains a network with one hidden layer to tell two spirals apart. The optimizer is tvmopt's AdamW. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvmopt_adamw.h"

enum { HIDDEN = 32, BATCH = 64, STEPS = 3000, HELD_OUT = 2000 };

static float inner[HIDDEN][3], outer[HIDDEN], inner_grad[HIDDEN][3], outer_grad[HIDDEN];

static void check(int code) {
  if (code == TVMOPT_OK) return;
  fprintf(stderr, "tvmopt: %s\n", tvmopt_message(code));
  exit(1);
}

static float uniform(void) { return rand() / (float)RAND_MAX; }

/* Draws a point, adds its share of the batch's gradient, and returns the probability given to its label. */
static float sample(void) {
  int label = rand() % 2;
  float radius = 0.5f + 2.5f * uniform(), angle = 3 * radius + 3.14159265f * label;
  float input[3] = {radius * cosf(angle), radius * sinf(angle), 1}, hidden[HIDDEN], logit = 0;
  for (int i = 0; i < HIDDEN; i++) {
    hidden[i] = tanhf(inner[i][0] * input[0] + inner[i][1] * input[1] + inner[i][2]);
    logit += outer[i] * hidden[i];
  }
  float probability = 1 / (1 + expf(-logit)), error = (probability - label) / BATCH;
  for (int i = 0; i < HIDDEN; i++) {
    outer_grad[i] += error * hidden[i];
    for (int j = 0; j < 3; j++) inner_grad[i][j] += error * outer[i] * (1 - hidden[i] * hidden[i]) * input[j];
  }
  return label ? probability : 1 - probability;
}

int main(void) {
  tvmopt_adamw_hyper hyper = TVMOPT_ADAMW_DEFAULTS;
  tvmopt_tensor tensors[] = {{.weight = inner, .grad = inner_grad, .rows = HIDDEN, .width = 3},
                             {.weight = outer, .grad = outer_grad, .rows = HIDDEN, .width = 1}};
  tvmopt_list model = {.tensors = tensors, .count = 2};
  size_t bytes = tvmopt_adamw_f32_list_bytes(&model);
  void *memory = malloc(bytes);
  check(tvmopt_adamw_f32_list_init(&model, memory, bytes, &hyper));
  for (int i = 0; i < 3 * HIDDEN; i++) inner[i / 3][i % 3] = 2 * uniform() - 1;
  for (int i = 0; i < HIDDEN; i++) outer[i] = 2 * uniform() - 1;

  for (int step = 0; step < STEPS; step++) {
    memset(inner_grad, 0, sizeof inner_grad);
    memset(outer_grad, 0, sizeof outer_grad);
    for (int i = 0; i < BATCH; i++) sample();
    hyper.lr = 0.05 * (1 - (double)step / STEPS);
    check(tvmopt_adamw_f32_list_step(&model, &hyper));
  }
  free(memory);

  int right = 0;
  for (int i = 0; i < HELD_OUT; i++) right += sample() > 0.5f;
  printf("accuracy on new points: %.1f%%\n", 100.0 * right / HELD_OUT);
  return 0;
}
