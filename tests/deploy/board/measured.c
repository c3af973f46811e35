/* Prints what board.h measures of 20,000 instructions and of a 1,000-byte frame. */
#include <stdio.h>

#include "board.h"

static void deep(void) {
  volatile char frame[1000];
  frame[0] = 0;
}

int main(void) {
  uint32_t turns = 10000, before = board_instructions();
  __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(turns) : : "cc");
  uint32_t instructions = board_instructions() - before;
  board_mark_stack();
  deep();
  size_t stack = board_stack_bytes();
  printf("%lu %u\n", instructions, stack);
  return 0;
}
