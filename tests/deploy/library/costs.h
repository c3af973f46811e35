/* Measures one kernel's functions. test_costs.py includes it once for each, with KERNEL, HYPER and DEFAULTS set. */
#ifndef COSTS_H
#define COSTS_H
#include <stdio.h>
#include <stdlib.h>

#include "cases.h"

#define JOINED(kernel, suffix) kernel##suffix
#define NAMED(kernel, suffix) JOINED(kernel, suffix)
#define OWN(suffix) NAMED(KERNEL, suffix)

enum { FEW = 2, MANY = 34, ROWS = 3, WIDTH = 299, PAINTED = 1 << 16, PAINT = 0xC3 };

static uint64_t memory[1 << 16], file[1 << 13], arrays[2][2 * ROWS * WIDTH];
static tvmopt_tensor tensors[MANY];
static const int64_t listed[] = {1, 0, 1};

static void need(int code) {
  if (code) exit(10 - code);
}

/* How much of the stack below the caller has been written since the last call. */
__attribute__((noinline)) static int stack_used(void) {
  unsigned char frame[PAINTED];
  volatile unsigned char *bytes = frame;
  __asm__ volatile("" : "+r"(bytes));
  int untouched = 0;
  while (untouched < PAINTED && bytes[untouched] == PAINT) untouched++;
  for (int i = 0; i < PAINTED; i++) bytes[i] = PAINT;
  return PAINTED - untouched;
}
#endif

#ifdef BOARD_MHZ
#include "board.h"

/* Of a step on tensors of one element, scattered in memory, that take turns between two sets of hyperparameters. */
static unsigned long OWN(_instructions)(size_t count, double max_grad_norm) {
  HYPER hyper = DEFAULTS, other = DEFAULTS;
  memset(arrays, 0x3D, sizeof arrays);
  for (size_t i = 0; i < count; i++) {
    uint64_t *pair = &arrays[0][i * i * 5 % 67 * 2];
    tensors[i] = (tvmopt_tensor){pair, pair + 1, 1, 1, i % 2 ? &other : NULL};
  }
  tvmopt_list list = {tensors, count, max_grad_norm};
  need(OWN(_list_init)(&list, memory, sizeof memory, &hyper));
  for (int i = 0; i < 4; i++) need(OWN(_list_step)(&list, &hyper)); /* pow has short cuts for the first steps */
  uint32_t before = board_instructions();
  need(OWN(_list_step)(&list, &hyper));
  return board_instructions() - before;
}

/* For one tensor and for each further one; then the same with clipping. */
static void OWN(_print_instructions)(void) {
  for (int norm = 0; norm < 2; norm++) {
    unsigned long further = OWN(_instructions)(MANY, norm) - OWN(_instructions)(FEW, norm);
    printf("%lu %lu ", OWN(_instructions)(1, norm), further / (MANY - FEW));
  }
}
#endif

static void OWN(_print_stack)(void) {
  static HYPER hyper = DEFAULTS;
  static tvmopt_list list;
  SETTINGS
  memset(arrays, 0x3D, sizeof arrays);
  tensors[0] = (tvmopt_tensor){arrays[0], arrays[1], ROWS, WIDTH, .indices = LISTED ? listed : NULL, .count = 3};
  list = (tvmopt_list){tensors, 1, 1.0};
  stack_used();
  need(OWN(_list_init)(&list, memory, sizeof memory, &hyper));
  need(OWN(_init)(memory, sizeof memory, ROWS, WIDTH, &hyper));
  for (int i = 0; i < 3; i++) need(OWN(_list_step)(&list, &hyper));
#if LISTED
  need(KERNEL((void *)arrays[0], (void *)arrays[1], listed, 3, ROWS, WIDTH, memory, &tensors->step, &hyper,
              &list.options));
#else
  need(KERNEL((void *)arrays[0], (void *)arrays[1], ROWS, WIDTH, memory, &tensors->step, &hyper, &list.options));
#endif
  need(OWN(_list_save)(&list, file, sizeof file, 0));
  need(OWN(_list_load)(&list, file, sizeof file));
  int used = stack_used();
  printf("%d ", used);
}
