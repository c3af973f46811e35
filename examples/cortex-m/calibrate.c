/* Learns, on the device, to correct a sensor that drifts with temperature. It has no heap and no operating system. */
#include <math.h>
#include <string.h>

#include "board.h"
#include "tvmopt_adamw.h"

enum { INPUTS = 2, HIDDEN = 24, LAYERS = 3, BATCH = 8, STEPS = 600, HELD_OUT = 500 };

/* Each row is one unit's weights, and then its bias. */
static struct {
  float first[HIDDEN][INPUTS + 1], second[HIDDEN][HIDDEN + 1], last[1][HIDDEN + 1];
} weights, grads;

static tvmopt_tensor layers[LAYERS] = {
    {.weight = weights.first, .grad = grads.first, .rows = HIDDEN, .width = INPUTS + 1},
    {.weight = weights.second, .grad = grads.second, .rows = HIDDEN, .width = HIDDEN + 1},
    {.weight = weights.last, .grad = grads.last, .rows = 1, .width = HIDDEN + 1},
};
static tvmopt_list model = {.tensors = layers, .count = LAYERS, .max_grad_norm = 1, .skip_nonfinite = 1};
static uint64_t memory[(TVMOPT_ADAMW_F32_LIST_BYTES(HIDDEN, INPUTS + 1) +
                        TVMOPT_ADAMW_F32_LIST_BYTES(HIDDEN, HIDDEN + 1) +
                        TVMOPT_ADAMW_F32_LIST_BYTES(1, HIDDEN + 1)) / 8];

/* From -1 to 1. */
static float noise(void) {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return (float)(int32_t)state / 2147483648.0f;
}

/* Stands in for the hardware: gives a reading and a temperature, and returns the true value. */
static float sense(float inputs[INPUTS]) {
  float truth = noise(), temperature = noise();
  inputs[0] = truth * (1 + 0.3f * temperature) + 0.2f * truth * truth - 0.4f * temperature * temperature;
  inputs[1] = temperature;
  return truth;
}

/* Runs the network on one reading, adds its share of the batch's gradient, and returns its error. */
static float learn_from(const float inputs[INPUTS], float truth) {
  float values[LAYERS + 1][HIDDEN + 1] = {{inputs[0], inputs[1]}}, blame[LAYERS + 1][HIDDEN + 1] = {{0}};
  for (int n = 0; n < LAYERS; n++) {
    const float *weight = layers[n].weight;
    values[n][layers[n].width - 1] = 1;
    for (size_t row = 0; row < layers[n].rows; row++) {
      float sum = 0;
      for (size_t i = 0; i < layers[n].width; i++) sum += *weight++ * values[n][i];
      values[n + 1][row] = sum < 0 && n < LAYERS - 1 ? 0 : sum;
    }
  }
  float error = values[LAYERS][0] - truth;
  blame[LAYERS][0] = error / BATCH;
  for (int n = LAYERS - 1; n >= 0; n--)
    for (size_t row = 0, width = layers[n].width; row < layers[n].rows; row++) {
      float *weight = (float *)layers[n].weight + row * width, *grad = (float *)layers[n].grad + row * width;
      if (n < LAYERS - 1 && values[n + 1][row] == 0) continue;
      for (size_t i = 0; i < width; i++) {
        grad[i] += blame[n + 1][row] * values[n][i];
        blame[n][i] += blame[n + 1][row] * weight[i];
      }
    }
  return error;
}

static void report(const char *label, float sum) {
  print(label), print_number((unsigned)(1000 * sum / HELD_OUT + 0.5f)), print(" thousandths\n");
}

int main(void) {
  for (int n = 0; n < LAYERS; n++)
    for (size_t i = 0; i < layers[n].rows * layers[n].width; i++)
      ((float *)layers[n].weight)[i] = noise() * sqrtf(3.0f / (float)layers[n].width);

  tvmopt_adamw_hyper hyper = TVMOPT_ADAMW_DEFAULTS;
  int code = tvmopt_adamw_f32_list_init(&model, memory, sizeof memory, &hyper);
  unsigned skipped = 0;
  float inputs[INPUTS];
  for (int step = 0; step < STEPS && code >= 0; step++) {
    memset(&grads, 0, sizeof grads);
    for (int i = 0; i < BATCH; i++) {
      float truth = sense(inputs);
      learn_from(inputs, step % 200 == 100 && i == 0 ? NAN : truth); /* now and then the reference fails */
    }
    hyper.lr = 0.02 * (STEPS - step) / STEPS;
    code = tvmopt_adamw_f32_list_step(&model, &hyper);
    skipped += code == TVMOPT_SKIPPED;
  }
  if (code < 0) return print(tvmopt_message(code)), 1;

  float raw = 0, corrected = 0;
  for (int i = 0; i < HELD_OUT; i++) {
    float truth = sense(inputs);
    raw += fabsf(inputs[0] - truth), corrected += fabsf(learn_from(inputs, truth));
  }
  print("skipped steps: "), print_number(skipped), print("\n");
  report("error of the sensor: ", raw), report("error once corrected: ", corrected);
  return 0;
}
