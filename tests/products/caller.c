/* Two Muon steps on three matrices, one by one and then as a list. It prints the weights of both ways. */
#include <stdio.h>
#include <stdlib.h>

#include "tvmopt_muon.h"

#define CHECK(condition) \
  if (!(condition)) return printf("line %d\n", __LINE__), 1

static float *filled(size_t count, uint32_t seed) {
  float *values = malloc(4 * count);
  for (size_t i = 0; i < count; i++) values[i] = (float)((i + seed) * (i + seed) % 1009) / 1009 - 0.5f;
  return values;
}

int main(void) {
  size_t shapes[3][2] = {{70, 9}, {66, 130}, {65, 129}}, largest = 0, all = 0;
  tvmopt_muon_hyper hyper = TVMOPT_MUON_DEFAULTS;
  hyper.lr = 0.1, hyper.ns_steps = 3;
  tvmopt_tensor tensors[3] = {{0}};
  for (int i = 0; i < 3; i++) {
    size_t rows = shapes[i][0], width = shapes[i][1], bytes = tvmopt_muon_f32_state_bytes(rows, width);
    size_t work = tvmopt_muon_f32_workspace_bytes(rows, width);
    float *weight = filled(rows * width, 1), *grad = filled(rows * width, 2);
    void *state = malloc(bytes);
    int64_t step = 0;
    tvmopt_options options = {malloc(work), work - 8};
    CHECK(work <= TVMOPT_MUON_F32_WORKSPACE_BYTES(rows, width));
    CHECK(tvmopt_muon_f32_init(state, bytes, rows, width, &hyper) == TVMOPT_OK);
    CHECK(tvmopt_muon_f32(weight, grad, rows, width, state, &step, &hyper, &options) == TVMOPT_SMALL_WORKSPACE);
    options.workspace_bytes = work, hyper.ns_steps = 2.5;
    CHECK(tvmopt_muon_f32(weight, grad, rows, width, state, &step, &hyper, &options) == TVMOPT_BAD_HYPER);
    hyper.ns_steps = 3;
    while (step < 2) CHECK(tvmopt_muon_f32(weight, grad, rows, width, state, &step, &hyper, &options) == TVMOPT_OK);
    for (size_t j = 0; j < rows * width; j++) printf("%.9g\n", weight[j]);
    tensors[i] = (tvmopt_tensor){.weight = filled(rows * width, 1), .grad = grad, .rows = rows, .width = width};
    largest = work > largest ? work : largest, all += bytes;
  }
  tvmopt_list list = {.tensors = tensors, .count = 3};
  size_t bytes = tvmopt_muon_f32_list_bytes(&list);
  CHECK(bytes < all + largest + 4096);
  CHECK(tvmopt_muon_f32_list_init(&list, malloc(bytes), bytes, &hyper) == TVMOPT_OK);
  for (int step = 0; step < 2; step++) CHECK(tvmopt_muon_f32_list_step(&list, &hyper) == TVMOPT_OK);
  for (int i = 0; i < 3; i++)
    for (size_t j = 0; j < shapes[i][0] * shapes[i][1]; j++) printf("%.9g\n", ((float *)tensors[i].weight)[j]);
  return 0;
}
