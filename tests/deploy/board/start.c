/* Starts a program on one of QEMU's Cortex-M boards. Its files and exit status reach the host by semihosting. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "board.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define SYSTICK ((volatile uint32_t *)0xE000E010)

enum { CONTROL, RELOAD, CURRENT, LONGEST = 0xFFFFFF, MARKED_WORDS = 16384, MARK = 0x5AC35AC3, FAULTED = 99 };

extern char data_in_flash[], data_start[], data_end[], end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void _fini(void) {}

static void fault(void) { _exit(FAULTED); }

void reset(void) {
  CPACR |= 0xF << 20; /* the FPU */
  __asm__ volatile("dsb; isb" ::: "memory");
  memcpy(data_start, data_in_flash, data_end - data_start);
  memset(data_end, 0, end - data_end);
  SYSTICK[RELOAD] = LONGEST;
  SYSTICK[CURRENT] = 0;
  SYSTICK[CONTROL] = 5; /* on, at the core's clock */
  while (!SYSTICK[CURRENT]) continue;
  initialise_monitor_handles();
  exit(main());
}

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};

/* With -icount shift=0, an instruction takes one nanosecond. */
uint32_t board_instructions(void) { return (uint64_t)(LONGEST - SYSTICK[CURRENT]) * 1000 / BOARD_MHZ; }

static volatile uint32_t *marked;

void board_mark_stack(void) {
  volatile uint32_t *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= MARKED_WORDS; i++) top[-i] = MARK;
  marked = __builtin_dwarf_cfa();
}

size_t board_stack_bytes(void) {
  int words = MARKED_WORDS;
  while (marked[-words] == MARK) words--;
  return 4 * words;
}
