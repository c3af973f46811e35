/* File handling for the programs that programs.py writes. */
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                           \
  do {                                                        \
    int code = (call);                                        \
    if (code != TVMOPT_OK) {                                  \
      printf("%s: %s\n", #call, tvmopt_message(code));        \
      exit(code == TVMOPT_UNSUPPORTED_CPU ? 0 : 1);           \
    }                                                         \
  } while (0)

static void *load(const char *name, size_t bytes) {
  void *data = malloc(bytes + 1);
  FILE *file = fopen(name, "rb");
  if (!file || !data || fread(data, 1, bytes, file) != bytes) abort();
  fclose(file);
  return data;
}

static void store(const char *name, const void *data, size_t bytes) {
  FILE *file = fopen(name, "wb");
  if (!file || !data || fwrite(data, 1, bytes, file) != bytes || fclose(file)) abort();
}

#ifdef ANNOUNCE_RVV
/* QEMU before 8.1 runs RISC-V vector code, but leaves its bit out of AT_HWCAP. */
unsigned long __real_getauxval(unsigned long key);
unsigned long __wrap_getauxval(unsigned long key) { return __real_getauxval(key) | (key == 16 ? 1 << 21 : 0); }
#endif
