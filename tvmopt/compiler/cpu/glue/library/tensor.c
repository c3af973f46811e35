/* The functions that take one tensor. */
#include "library.h"

#ifdef TVMOPT_OPENMP
/* What GCC turns `omp parallel` into. LLVM's runtime has it too, so either compiler may link the program. */
void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_max_threads(void);

static void openmp(void (*work)(void *), void *data, int threads, void *context) {
  GOMP_parallel(work, data, threads, 0);
}

void tvmopt_default_threads(tvmopt_options *options) {
  if (!options->parallel) options->parallel = openmp;
  if (options->threads) return;
  int threads = omp_get_max_threads();
  options->threads = threads < TVMOPT_MOST_THREADS ? threads : TVMOPT_MOST_THREADS;
}
#else
void tvmopt_default_threads(tvmopt_options *options) { (void)options; }
#endif

size_t tvmopt_workspace_bytes(const tvmopt_form *form, size_t rows, size_t width, size_t count) {
  tvmopt_shape shape = tvmopt_new_shape(form, rows, width);
  if (!tvmopt_shape_fits(form, shape, (int64_t)count)) return SIZE_MAX;
  return tvmopt_size(tvmopt_workspace(form, shape, (int64_t)count));
}

int tvmopt_init(const tvmopt_handle *kernel, const tvmopt_room *room, void *state, size_t bytes, size_t rows,
                size_t width, const void *hyper) {
  if (!hyper) return TVMOPT_BAD_POINTER;
  if (!tvmopt_cpu_fits()) return TVMOPT_UNSUPPORTED_CPU;
  if (tvmopt_state_bytes(kernel->form, rows, width) == SIZE_MAX) return TVMOPT_BAD_SHAPE;
  if (!tvmopt_aligned(state)) return TVMOPT_BAD_POINTER;
  /* A program may have the first release's size written into it. */
  while (kernel && bytes < tvmopt_state_bytes(kernel->form, rows, width)) kernel = kernel->earlier;
  if (!kernel) return TVMOPT_BAD_STATE;
  kernel->read(hyper, room->hyper);
  int code = tvmopt_first_items(kernel->form, room->hyper, room->job);
  if (code == TVMOPT_OK) tvmopt_fill(kernel->form, state, rows, width, room->job);
  return code;
}

int tvmopt_update(const tvmopt_handle *kernel, const tvmopt_room *room, const void *weight, const void *grad,
                  const void *extra, size_t count, size_t rows, size_t width, void *state, int64_t *step,
                  const void *hyper, const tvmopt_options *options) {
  int code = hyper && step ? tvmopt_open(&kernel, state, rows, width) : TVMOPT_BAD_POINTER;
  if (code) return code;
  const tvmopt_form *form = kernel->form;
  tvmopt_call call = {.shape = ((tvmopt_header *)state)->shape,
                      .weight = weight,
                      .grad = grad,
                      .extra = extra,
                      .count = (int64_t)count,
                      .slots = room->slots,
                      .clock = room->clock,
                      .hyper = room->hyper,
                      .job = room->job};
  if (options) call.options = *options;
  tvmopt_default_threads(&call.options);
  for (int i = 0; i < form->slot_count; i++) room->slots[i] = (char *)state + tvmopt_offset(form, call.shape, i);
  kernel->read(hyper, room->hyper);
  tvmopt_read_clock(form, state, *step, room->clock);
  code = tvmopt_step(form, &call);
  if (code == TVMOPT_OK) tvmopt_write_clock(form, state, step, room->clock);
  return code;
}
