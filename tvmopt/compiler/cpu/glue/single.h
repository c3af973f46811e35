/* One checked step on one tensor, for the C library and for a module's single-tensor entries. */
#ifndef TVMOPT_SINGLE_H
#define TVMOPT_SINGLE_H
#include "steps.h"

enum { TVMOPT_MODE_DENSE, TVMOPT_MODE_OUT, TVMOPT_MODE_ROWS };
enum { TVMOPT_PER_ELEMENT, TVMOPT_PER_ROW, TVMOPT_PER_BLOCK };
enum { TVMOPT_MAY_BE_NAN = 1, TVMOPT_NOT_ZERO = 2, TVMOPT_ZERO_OR_ONE = 4 };

typedef struct {
  double low, high; /* inclusive */
  int flags;
} tvmopt_domain;

typedef struct {
  const char *name;
  int itemsize, per;
  int source; /* the hyperparameter that it starts from, or -1 */
} tvmopt_slot;

typedef void tvmopt_start_fn(int64_t hyper, int64_t words); /* see stages/start.py */

typedef struct {
  const tvmopt_kernel *kernel;
  tvmopt_start_fn *start;
  int64_t tile, grain;
  uint64_t identity; /* the same for kernels that can share a state */
  int mode, by_row, sequential, weight_size, grad_size;
  int slot_count, hyper_count, scalar_count;
  const tvmopt_slot *slots;
  const tvmopt_domain *domains;
  const double *scalars; /* their initial values */
} tvmopt_form;

typedef struct {
  int64_t rows, width;
  int64_t by_row; /* whether lines and 8-bit blocks restart at each row */
} tvmopt_shape;

typedef struct {
  tvmopt_shape shape;
  const void *weight, *grad;
  const void *extra; /* the out array, or `count` row indices */
  int64_t count;
  void *const *slots;
  double *clock;
  const double *hyper;
  tvmopt_options options;
  int64_t culprit; /* set to the place of a refused hyperparameter or index */
} tvmopt_call;

int tvmopt_cpu_fits(void);
int tvmopt_shape_fits(const tvmopt_form *form, tvmopt_shape shape, int64_t count);
int tvmopt_in_domain(const tvmopt_domain *domain, double value);
int64_t tvmopt_items(const tvmopt_slot *slot, tvmopt_shape shape);
int64_t tvmopt_workspace(const tvmopt_form *form, tvmopt_shape shape, int64_t count);
int64_t tvmopt_partial_bytes(const tvmopt_form *form, tvmopt_shape shape, int64_t count);
/* `lines` is the number of rows, or of distinct listed ones. Of the arrays it reads `hyper` alone. */
void tvmopt_write_job(const tvmopt_form *form, const tvmopt_call *call, int64_t lines, int64_t *job);
int tvmopt_step(const tvmopt_form *form, tvmopt_call *call);

/* library.c, in static libraries. */
size_t tvmopt_state_bytes(const tvmopt_form *form, size_t rows, size_t width);
size_t tvmopt_workspace_bytes(const tvmopt_form *form, size_t rows, size_t width, size_t count);
int tvmopt_init(const tvmopt_form *form, void *state, size_t bytes, size_t rows, size_t width,
                const double *hyper);
void *tvmopt_array(const tvmopt_form *form, void *state, const char *name, size_t *bytes);
int tvmopt_update(const tvmopt_form *form, const void *weight, const void *grad, const void *extra,
                  size_t count, size_t rows, size_t width, void *state, int64_t *step, const double *hyper,
                  const tvmopt_options *options);
#endif
