/* Measurements for a program on one of QEMU's Cortex-M boards. */
#include <stddef.h>
#include <stdint.h>

/* Instructions run so far, to within 50. It starts again from zero after 500 million or more. */
uint32_t board_instructions(void);

/* The second gives the most stack that was used below the caller since the first, up to 64 kB. */
void board_mark_stack(void);
size_t board_stack_bytes(void);
