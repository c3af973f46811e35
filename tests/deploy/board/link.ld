/* The symbols boot, flash and ram come from the command line. */
MEMORY {
  BOOT : ORIGIN = boot, LENGTH = 1K
  FLASH : ORIGIN = flash, LENGTH = 2M
  RAM : ORIGIN = ram, LENGTH = 4M
}
ENTRY(reset)
SECTIONS {
  .vectors : { KEEP(*(.vectors)) } > BOOT
  .text : { *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : ALIGN(8) { data_start = .; *(.data*) . = ALIGN(8); data_end = .; } > RAM AT > FLASH
  .bss : { *(.bss*) *(COMMON) . = ALIGN(8); end = .; } > RAM
  data_in_flash = LOADADDR(.data);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
