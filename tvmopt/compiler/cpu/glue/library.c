/* The C library's state: a header, the tensor's scalars, then each array. It holds no pointer. */
#include <string.h>

#include "single.h"

#define CACHE_LINE 64

typedef struct {
  uint64_t identity;
  tvmopt_shape shape;
  double scalars[];
} header;

#ifdef TVMOPT_OPENMP
/* What GCC turns `omp parallel` into. LLVM's runtime has it too, so either compiler may link the program. */
void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_max_threads(void);

static void openmp(void (*work)(void *), void *data, int threads, void *context) {
  GOMP_parallel(work, data, threads, 0);
}
#endif

static int64_t padded(int64_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

/* Where a slot starts. Past the last slot, this is the size of the whole. */
static int64_t offset(const tvmopt_form *form, tvmopt_shape shape, int slot) {
  int64_t bytes = padded(sizeof(header) + 8 * form->scalar_count);
  for (int i = 0; i < slot; i++) bytes += padded(tvmopt_items(&form->slots[i], shape) * form->slots[i].itemsize);
  return bytes;
}

static tvmopt_shape shape_of(const tvmopt_form *form, size_t rows, size_t width) {
  return (tvmopt_shape){(int64_t)rows, (int64_t)width, form->by_row};
}

static int aligned(const void *state) { return state && (uintptr_t)state % 8 == 0; }

size_t tvmopt_state_bytes(const tvmopt_form *form, size_t rows, size_t width) {
  tvmopt_shape shape = shape_of(form, rows, width);
  if (!tvmopt_shape_fits(form, shape, 0)) return SIZE_MAX;
  int64_t bytes = offset(form, shape, form->slot_count);
  return bytes <= PTRDIFF_MAX ? (size_t)bytes : SIZE_MAX;
}

size_t tvmopt_workspace_bytes(const tvmopt_form *form, size_t rows, size_t width, size_t count) {
  tvmopt_shape shape = shape_of(form, rows, width);
  if (!tvmopt_shape_fits(form, shape, (int64_t)count)) return SIZE_MAX;
  int64_t bytes = tvmopt_workspace(form, shape, (int64_t)count);
  return bytes <= PTRDIFF_MAX ? (size_t)bytes : SIZE_MAX;
}

int tvmopt_init(const tvmopt_form *form, void *state, size_t bytes, size_t rows, size_t width,
                const double *hyper) {
  size_t needed = tvmopt_state_bytes(form, rows, width);
  if (!tvmopt_cpu_fits()) return TVMOPT_UNSUPPORTED_CPU;
  if (needed == SIZE_MAX) return TVMOPT_BAD_SHAPE;
  if (!aligned(state)) return TVMOPT_BAD_POINTER;
  if (bytes < needed) return TVMOPT_BAD_STATE;
  for (const tvmopt_slot *slot = form->slots; slot < form->slots + form->slot_count; slot++)
    if (slot->source >= 0 && !tvmopt_in_domain(&form->domains[slot->source], hyper[slot->source]))
      return TVMOPT_BAD_HYPER;
  uint64_t items[form->slot_count + 1];
  form->start(TVMOPT_ADDRESS(hyper), TVMOPT_ADDRESS(memset(items, 0, sizeof items)));
  if (!items[form->slot_count]) return TVMOPT_BAD_HYPER;
  header *head = memset(state, 0, needed);
  head->identity = form->identity;
  head->shape = shape_of(form, rows, width);
  memcpy(head->scalars, form->scalars, 8 * form->scalar_count);
  for (int i = 0; i < form->slot_count; i++) {
    char *array = (char *)state + offset(form, head->shape, i);
    int size = form->slots[i].itemsize; /* every target is little-endian */
    for (int64_t j = items[i] ? tvmopt_items(&form->slots[i], head->shape) : 0; j--;)
      memcpy(array + j * size, &items[i], size);
  }
  return TVMOPT_OK;
}

void *tvmopt_array(const tvmopt_form *form, void *state, const char *name, size_t *bytes) {
  const header *head = state;
  if (!aligned(state) || !name || head->identity != form->identity) return NULL;
  for (int i = 0; i < form->slot_count; i++) {
    if (strcmp(name, form->slots[i].name) != 0) continue;
    if (bytes) *bytes = (size_t)(tvmopt_items(&form->slots[i], head->shape) * form->slots[i].itemsize);
    return (char *)state + offset(form, head->shape, i);
  }
  return NULL;
}

int tvmopt_update(const tvmopt_form *form, const void *weight, const void *grad, const void *extra,
                  size_t count, size_t rows, size_t width, void *state, int64_t *step, const double *hyper,
                  const tvmopt_options *options) {
  header *head = state;
  if (!aligned(state) || !step) return TVMOPT_BAD_POINTER;
  if (tvmopt_state_bytes(form, rows, width) == SIZE_MAX) return TVMOPT_BAD_SHAPE;
  if (head->identity != form->identity || head->shape.rows != (int64_t)rows ||
      head->shape.width != (int64_t)width || head->shape.by_row < form->by_row)
    return TVMOPT_BAD_STATE;
  void *slots[form->slot_count + 1];
  for (int i = 0; i < form->slot_count; i++) slots[i] = (char *)state + offset(form, head->shape, i);
  double clock[TVMOPT_SCALARS + form->scalar_count];
  clock[TVMOPT_STEPS_TAKEN] = (double)*step;
  clock[TVMOPT_FRESH] = 0;
  memcpy(clock + TVMOPT_SCALARS, head->scalars, 8 * form->scalar_count);
  tvmopt_call call = {head->shape, weight, grad, extra, (int64_t)count, slots, clock, hyper};
  if (options) call.options = *options;
#ifdef TVMOPT_OPENMP
  if (!call.options.parallel) call.options.parallel = openmp;
  if (!call.options.threads) {
    int threads = omp_get_max_threads();
    call.options.threads = threads < TVMOPT_MOST_THREADS ? threads : TVMOPT_MOST_THREADS;
  }
#endif
  int code = tvmopt_step(form, &call);
  if (code != TVMOPT_OK) return code;
  memcpy(head->scalars, clock + TVMOPT_SCALARS, 8 * form->scalar_count);
  ++*step;
  return TVMOPT_OK;
}
