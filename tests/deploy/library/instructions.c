/* Prints the instructions of a list's fifth step, on a board: for one tensor, and for each further one.
   Each tensor has one element, and they take turns between two sets of hyperparameters, as weights and biases do. */
#include <stdio.h>
#include <stdlib.h>

#include "board.h"
#include "cases.h"

#define JOINED(kernel, suffix) kernel##suffix
#define OF(kernel, suffix) JOINED(kernel, suffix)

enum { FEW = 2, MANY = 34 };

static ITEM weights[MANY], grads[MANY];
static tvmopt_tensor tensors[MANY];
static uint64_t memory[4096];

static unsigned long instructions(size_t count, double max_grad_norm) {
  HYPER decayed = DEFAULTS, plain = DEFAULTS;
  decayed.weight_decay = 0.1, plain.weight_decay = 0;
  for (size_t i = 0; i < count; i++) {
    weights[i] = grads[i] = (ITEM)(15000 + i);
    tensors[i] = (tvmopt_tensor){&weights[i], &grads[i], 1, 1, i % 2 ? &plain : NULL};
  }
  tvmopt_list list = {tensors, count, max_grad_norm};
  if (OF(KERNEL, _list_init)(&list, memory, sizeof memory, &decayed)) abort();
  for (int i = 0; i < 4; i++) /* pow has short cuts for the first steps */
    if (OF(KERNEL, _list_step)(&list, &decayed)) abort();
  uint32_t before = board_instructions();
  if (OF(KERNEL, _list_step)(&list, &decayed)) abort();
  return board_instructions() - before;
}

int main(void) {
  for (int clipped = 0; clipped < 2; clipped++)
    printf("%lu %lu\n", instructions(1, clipped), (instructions(MANY, clipped) - instructions(FEW, clipped)) / (MANY - FEW));
  return 0;
}
