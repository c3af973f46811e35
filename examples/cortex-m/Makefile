# tvmopt build adamw -o out --c --target cortex-m4
# make -C examples/cortex-m run TVMOPT_DIR=$PWD/out
TVMOPT_DIR ?= ../../out
CFLAGS = -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mthumb -mfloat-abi=hard -std=c99 -O2 -Wall -Wextra

# With no system calls to link against, anything that wanted a heap would fail here.
$(TVMOPT_DIR)/calibrate.elf: calibrate.c board.c board.h link.ld $(TVMOPT_DIR)/libtvmopt_adamw.a
	arm-none-eabi-gcc $(CFLAGS) -I$(TVMOPT_DIR) $(filter %.c %.a,$^) -o $@ \
	  --specs=nano.specs -nostartfiles -Tlink.ld -Wl,--gc-sections,--print-memory-usage,-z,noexecstack -lm

run: $(TVMOPT_DIR)/calibrate.elf
	qemu-system-arm -M mps2-an386 -nodefaults -display none -nic none -semihosting -kernel $<

.PHONY: run
