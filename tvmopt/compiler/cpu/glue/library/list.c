/* One step over a list of tensors. All is checked before the first write outside the workspace.

   The workspace has a member and the spans of each tensor, then a table of jobs for each kernel, and from its
   far end backward each tensor's clock and scratch memory. What lies past that end is for matrix products. */
#include <math.h>
#include <string.h>

#include "library.h"

enum { SPANS = TVMOPT_OWN_ARRAYS + 1 }; /* with the state */

typedef struct {
  const tvmopt_handle *kernel; /* NULL for a tensor with no gradient */
  const void *hyper;
  int64_t *job;
  size_t leads; /* for the first of its kernel, how many jobs that table has */
} member;

typedef char bookkeeping_fits[sizeof(member) + SPANS * sizeof(tvmopt_range) <= TVMOPT_BOOKKEEPING ? 1 : -1];

typedef struct {
  tvmopt_list *list;
  member *members;
  int64_t *front, *back; /* of the workspace's unused part */
  int skipped, joint;
} plan;

int tvmopt_open_list(tvmopt_list *list) {
  if (!list) return TVMOPT_BAD_POINTER;
  list->culprit = list->count;
  return list->tensors || !list->count ? TVMOPT_OK : TVMOPT_BAD_POINTER;
}

static const tvmopt_handle *kernel_of(const tvmopt_handle *kernel, const tvmopt_tensor *tensor) {
  return !tensor->kernel ? kernel : tensor->kernel->glue == tvmopt_cpu_fits ? tensor->kernel : NULL;
}

/* The call's hyperparameters are no use to a tensor of another rule. */
static const void *hyper_of(const tvmopt_handle *kernel, const tvmopt_tensor *tensor, const void *hyper) {
  if (tensor->hyper) return tensor->hyper;
  return !tensor->kernel || strcmp(tensor->kernel->rule, kernel->rule) == 0 ? hyper : NULL;
}

int tvmopt_open_tensor(const tvmopt_handle **kernel, const tvmopt_tensor *tensor) {
  if (!(*kernel = kernel_of(*kernel, tensor))) return TVMOPT_BAD_OPTION;
  if (tensor->step >> 53) return TVMOPT_BAD_STEP;
  return tvmopt_open(kernel, tensor->state, tensor->rows, tensor->width);
}

static int64_t listed_rows(const tvmopt_form *form, const tvmopt_tensor *tensor) {
  return form->mode == TVMOPT_MODE_ROWS ? (int64_t)tensor->count : 0;
}

static int64_t scratch_words(const tvmopt_form *form, tvmopt_shape shape, int64_t count) {
  int64_t norm = form->kernel->sums ? 0 : tvmopt_partial_bytes(form, shape, count); /* else it has those of the sums */
  return TVMOPT_SCALARS + form->scalar_count + ((tvmopt_own_workspace(form, shape, count) + norm) >> 3);
}

static void make_room(int64_t *largest, const tvmopt_form *form, tvmopt_shape shape) {
  int64_t bytes = tvmopt_matrix_bytes(form, shape);
  if (bytes > *largest) *largest = bytes;
}

/* For the states that the tensors have or, if `fresh`, with new ones. */
static size_t total_bytes(const tvmopt_handle *kernel, const tvmopt_list *list, int fresh) {
  if (!list || (list->count && !list->tensors)) return SIZE_MAX;
  int64_t total = 0, matrices = 0;
  for (size_t i = 0; i < list->count && total <= PTRDIFF_MAX / 2; i++) {
    const tvmopt_tensor *tensor = &list->tensors[i];
    const tvmopt_handle *own = kernel_of(kernel, tensor);
    int opened = !fresh && tensor->state;
    if (!own || (opened && tvmopt_open(&own, tensor->state, tensor->rows, tensor->width))) return SIZE_MAX;
    const tvmopt_form *form = own->form;
    tvmopt_shape shape = tvmopt_new_shape(form, tensor->rows, tensor->width);
    if (opened) shape = ((const tvmopt_header *)tensor->state)->shape;
    if (!tvmopt_shape_fits(form, shape, listed_rows(form, tensor))) return SIZE_MAX;
    total += TVMOPT_BOOKKEEPING + 8 * (form->kernel->words + scratch_words(form, shape, listed_rows(form, tensor)));
    total += fresh ? tvmopt_offset(form, shape, form->slot_count) : 0;
    make_room(&matrices, form, shape);
  }
  total += matrices;
  return total <= PTRDIFF_MAX / 2 ? (size_t)total : SIZE_MAX;
}

size_t tvmopt_list_bytes(const tvmopt_handle *kernel, const tvmopt_list *list) { return total_bytes(kernel, list, 1); }

size_t tvmopt_list_workspace_bytes(const tvmopt_handle *kernel, const tvmopt_list *list) {
  return total_bytes(kernel, list, 0);
}

/* The first items of a tensor's slots, at the start of `room`, which is as long as a job. */
static int first_items(const tvmopt_handle *own, const void *hyper, int64_t *room) {
  double *values = (double *)room + own->form->slot_count + 1;
  own->read(hyper, values);
  return tvmopt_first_items(own->form, values, room);
}

int tvmopt_list_init(const tvmopt_handle *kernel, tvmopt_list *list, void *memory, size_t bytes, const void *hyper) {
  int code = tvmopt_open_list(list);
  if (code) return code;
  if (!tvmopt_cpu_fits()) return TVMOPT_UNSUPPORTED_CPU;
  tvmopt_tensor *tensors = list->tensors;
  tvmopt_range whole = tvmopt_range_of(memory, (int64_t)bytes, 1, 1);
  size_t states = 0, i;
  for (i = 0; list->culprit = i, i < list->count; i++) {
    const tvmopt_handle *own = kernel_of(kernel, &tensors[i]);
    if (!own) return TVMOPT_BAD_OPTION;
    if (!hyper_of(kernel, &tensors[i], hyper)) return TVMOPT_BAD_POINTER;
    size_t size = tvmopt_state_bytes(own->form, tensors[i].rows, tensors[i].width);
    if (size == SIZE_MAX) return TVMOPT_BAD_SHAPE;
    tvmopt_range weight = tvmopt_range_of(tensors[i].weight, tensors[i].rows * tensors[i].width, own->form->weight_size, 1);
    if (tensors[i].weight && tvmopt_clash(&weight, &whole)) return TVMOPT_OVERLAP;
    states += size;
  }
  size_t needed = tvmopt_list_bytes(kernel, list);
  if (needed == SIZE_MAX) return TVMOPT_BAD_SHAPE;
  if (needed && !tvmopt_aligned(memory)) return TVMOPT_BAD_POINTER;
  if (bytes < needed) return TVMOPT_BAD_STATE;
  char *next = memory;
  int64_t *workspace = TVMOPT_POINTER((uintptr_t)memory + states);
  for (i = 0; list->culprit = i, i < list->count; i++)
    if ((code = first_items(kernel_of(kernel, &tensors[i]), hyper_of(kernel, &tensors[i], hyper), workspace))) return code;
  for (i = 0; i < list->count; i++) {
    const tvmopt_handle *own = kernel_of(kernel, &tensors[i]);
    first_items(own, hyper_of(kernel, &tensors[i], hyper), workspace);
    tvmopt_fill(own->form, next, tensors[i].rows, tensors[i].width, workspace);
    tensors[i].state = next;
    tensors[i].step = 0;
    next += tvmopt_state_bytes(own->form, tensors[i].rows, tensors[i].width);
  }
  list->options.workspace = workspace;
  list->options.workspace_bytes = bytes - states;
  return TVMOPT_OK;
}

static void describe(const tvmopt_form *form, const tvmopt_tensor *tensor, tvmopt_call *call) {
  call->shape = ((const tvmopt_header *)tensor->state)->shape;
  call->weight = tensor->weight;
  call->grad = tensor->grad;
  call->extra = form->mode == TVMOPT_MODE_OUT ? tensor->out : (const void *)tensor->indices;
  call->count = listed_rows(form, tensor);
}

static void spans_of(const tvmopt_form *form, const tvmopt_tensor *tensor, tvmopt_call *call, tvmopt_range *spans) {
  describe(form, tensor, call);
  tvmopt_own_arrays(form, call, spans);
  spans[SPANS - 1] = tvmopt_range_of(tensor->state, tvmopt_offset(form, call->shape, form->slot_count) >> 3, 8, 1);
}

/* What can be checked before the workspace is written. It adds the tensor's words to `needed`. */
static int check_tensor(const tvmopt_handle *kernel, const tvmopt_tensor *tensor, const tvmopt_options *options,
                        int64_t *needed, int64_t *matrices) {
  int code = tvmopt_open_tensor(&kernel, tensor);
  if (code) return code;
  const tvmopt_form *form = kernel->form;
  tvmopt_range spans[SPANS], workspace = tvmopt_range_of(options->workspace, (int64_t)options->workspace_bytes, 1, 1);
  tvmopt_call call;
  spans_of(form, tensor, &call, spans);
  if (!tvmopt_shape_fits(form, call.shape, call.count)) return TVMOPT_BAD_SHAPE;
  /* A dense kernel would take the listed rows' gradient for the whole tensor's. */
  if (!tvmopt_options_fit(form, options) || (tensor->indices && form->mode != TVMOPT_MODE_ROWS) ||
      (tensor->out && form->mode != TVMOPT_MODE_OUT))
    return TVMOPT_BAD_OPTION;
  for (int i = 0; i < SPANS; i++) {
    if (tvmopt_misplaced(&spans[i])) return TVMOPT_BAD_POINTER;
    if (tvmopt_clash(&spans[i], &workspace)) return TVMOPT_OVERLAP;
  }
  *needed += form->kernel->words + scratch_words(form, call.shape, call.count);
  make_room(matrices, form, call.shape);
  return TVMOPT_OK;
}

static int any_overlap(tvmopt_range *spans, size_t count) {
  size_t gap = 1;
  while (gap < count / 9) gap = 3 * gap + 1;
  for (; gap; gap /= 3) /* Shell's sort, since qsort may allocate */
    for (size_t i = gap, j; i < count; i++) {
      tvmopt_range moved = spans[i];
      for (j = i; j >= gap && spans[j - gap].low > moved.low; j -= gap) spans[j] = spans[j - gap];
      if (j != i) spans[j] = moved;
    }
  uintptr_t reach = 0, written = 0; /* how far the spans so far go, and the written ones among them */
  for (const tvmopt_range *span = spans; span < spans + count; span++) {
    if (span->low < (span->written ? reach : written)) return 1;
    if (span->high > reach) reach = span->high;
    if (span->written && span->high > written) written = span->high;
  }
  return 0;
}

static int enrol(const tvmopt_handle *kernel, const plan *p, const void *hyper) {
  tvmopt_list *list = p->list;
  tvmopt_range *spans = (tvmopt_range *)(p->members + list->count), *last = spans, own[SPANS];
  for (size_t i = 0; list->culprit = i, i < list->count; i++) {
    const tvmopt_tensor *tensor = &list->tensors[i];
    member *each = &p->members[i];
    each->kernel = NULL, each->job = NULL, each->leads = 0;
    if (!tensor->grad) continue;
    if (!(each->hyper = hyper_of(kernel, tensor, hyper))) return TVMOPT_BAD_POINTER;
    each->kernel = kernel_of(kernel, tensor);
    if (each->kernel->earlier) tvmopt_open(&each->kernel, tensor->state, tensor->rows, tensor->width);
    tvmopt_call call;
    spans_of(each->kernel->form, tensor, &call, own);
    for (int j = 0; j < SPANS; j++)
      if (own[j].low != own[j].high) *last++ = own[j];
  }
  return any_overlap(spans, (size_t)(last - spans)) ? TVMOPT_OVERLAP : TVMOPT_OK;
}

/* Fills the call's clock, and points its job at the arrays. */
static void locate_state(const tvmopt_form *form, const tvmopt_tensor *tensor, tvmopt_call *call) {
  tvmopt_read_clock(form, tensor->state, tensor->step, call->clock);
  for (int i = 0; i < form->slot_count; i++)
    call->job[TVMOPT_SLOTS + i] = TVMOPT_ADDRESS(tensor->state) + tvmopt_offset(form, call->shape, i);
}

/* `like` is a job with the same kernel and hyperparameters, or NULL. */
static int add_job(plan *p, size_t place, tvmopt_call *call, const int64_t *like) {
  const tvmopt_tensor *tensor = &p->list->tensors[p->list->culprit = place];
  member *each = &p->members[place];
  const tvmopt_form *form = each->kernel->form;
  describe(form, tensor, call);
  int64_t *job = each->job = call->job = p->front;
  p->front += form->kernel->words;
  p->back -= scratch_words(form, call->shape, call->count);
  call->clock = (double *)p->back;
  call->options.workspace = p->back + TVMOPT_SCALARS + form->scalar_count;
  call->options.position = p->list->options.position + place;
  locate_state(form, tensor, call);
  if (form->mode_word && !call->clock[form->mode_word]) return TVMOPT_EVALUATING;
  p->joint |= form->kernel->pooling != 0;
  int first = TVMOPT_SLOTS + form->slot_count;
  if (like) {
    for (int i = first; i < first + form->hyper_count; i++) job[i] = like[i];
  } else {
    double *values = (double *)job + first;
    each->kernel->read(each->hyper, values);
    if (tvmopt_refused_hyper(form, values) >= 0) return TVMOPT_BAD_HYPER;
    for (int i = 0; i < form->hyper_count; i++)
      p->skipped |= form->domains[i].flags & TVMOPT_SKIPS && !(values[i] != 0 && values[i] - values[i] == 0);
  }
  int64_t lines = tvmopt_lines(form, call);
  if (lines < 0) return TVMOPT_BAD_ROW;
  tvmopt_write_job(form, call, lines, job);
  return TVMOPT_OK;
}

/* Jobs with the same hyperparameters become neighbours, and so share one computation of their coefficients. */
static int add_tables(plan *p) {
  member *members = p->members, *end = members + p->list->count;
  tvmopt_call call = {.options = p->list->options, .matrices = TVMOPT_ADDRESS(p->back)};
  call.matrix_bytes = TVMOPT_ADDRESS(call.options.workspace) + (int64_t)call.options.workspace_bytes - call.matrices;
  for (member *leader = members; leader < end; leader++) {
    if (!leader->kernel || leader->job) continue;
    for (member *first = leader; first < end; first++) {
      if (first->kernel != leader->kernel || first->job) continue;
      for (member *each = first; each < end; each++) {
        if (each->kernel != first->kernel || each->hyper != first->hyper) continue;
        int code = add_job(p, (size_t)(each - members), &call, first->job);
        if (code) return code;
        leader->leads++;
      }
    }
  }
  p->list->culprit = p->list->count;
  return TVMOPT_OK;
}

static void run_table(const plan *p, const member *leader, const tvmopt_options *options, int64_t phases,
                      double *gate) {
  const tvmopt_kernel *kernel = leader->kernel->form->kernel;
  tvmopt_team team = tvmopt_team_for(leader->kernel->form, options);
  for (const tvmopt_pass *pass = kernel->passes; pass < kernel->passes + kernel->pass_count; pass++) {
    if (!(phases & pass->bit)) continue;
    if (kernel->products && pass->bit == kernel->products->first_bit) { /* each job must run through the rest */
      tvmopt_run_on(&team, kernel, phases & -pass->bit, leader->job, (int64_t)leader->leads, gate);
      return;
    }
    if (!pass->adds) tvmopt_run_on(&team, kernel, pass->bit, leader->job, (int64_t)leader->leads, gate);
    else
      for (const member *each = leader; each < p->members + p->list->count; each++)
        if (each->kernel == leader->kernel) tvmopt_run_on(&team, kernel, pass->bit, each->job, 1, gate);
  }
}

static int64_t pooling_of(const member *each) { return each->kernel->form->kernel->pooling; }

/* Sums over all tensors add up in Python's order: kernel by kernel, with those for rows last.
   `pooling` chooses the passes that all must be through first, or the others. */
static void run(const plan *p, int64_t phases, int pooling, double *gate) {
  tvmopt_options options = p->list->options;
  tvmopt_default_threads(&options);
  for (int listed = 0; listed < 2; listed++)
    for (const member *each = p->members; each < p->members + p->list->count; each++)
      if (each->leads && (each->kernel->form->mode == TVMOPT_MODE_ROWS) == listed)
        run_table(p, each, &options, phases & (pooling ? pooling_of(each) : ~pooling_of(each)), gate);
}

static int run_gated(const plan *p) {
  tvmopt_list *list = p->list;
  double gate[TVMOPT_GATE_SIZE] = {0};
  gate[TVMOPT_GATE_MAX_NORM] = list->max_grad_norm ? list->max_grad_norm : INFINITY;
  gate[TVMOPT_GATE_SKIP_NONFINITE] = list->skip_nonfinite != 0;
  gate[TVMOPT_GATE_UNSCALE] = list->loss_scale ? 1 / list->loss_scale : 1;
  int measures = gate[TVMOPT_GATE_MAX_NORM] < INFINITY || list->skip_nonfinite;
  if (measures) run(p, TVMOPT_NORM, 0, gate);
  if (p->joint) run(p, TVMOPT_STEP, 1, gate);
  run(p, TVMOPT_STEP, 0, measures || list->loss_scale || p->joint ? gate : NULL);
  list->grad_norm = measures ? gate[TVMOPT_GATE_NORM] : NAN;
  return gate[TVMOPT_GATE_SKIPPED] ? TVMOPT_SKIPPED : TVMOPT_OK;
}

/* The first tensor of a joint rule that stepped gives its shared scalars to the others, resting or not. */
static void share_scalars(const tvmopt_handle *kernel, const plan *p) {
  const member *source = p->members, *end = source + p->list->count;
  while (source < end && !(source->kernel && source->kernel->form->shared)) source++;
  for (size_t i = 0; source < end && i < p->list->count; i++) {
    const tvmopt_handle *own = kernel;
    const tvmopt_tensor *tensor = &p->list->tensors[i];
    const double *from = (const double *)TVMOPT_POINTER(source->job[TVMOPT_CLOCK]) + TVMOPT_SCALARS;
    if (tvmopt_open_tensor(&own, tensor) || strcmp(own->rule, source->kernel->rule) != 0) continue;
    for (int j = 0; j < own->form->scalar_count && j < 64; j++)
      if ((own->form->shared & source->kernel->form->shared) >> j & 1) ((double *)tvmopt_scalars_in(tensor->state))[j] = from[j];
    tvmopt_seal(own->form, tensor->state);
  }
}

int tvmopt_list_step(const tvmopt_handle *kernel, tvmopt_list *list, const void *hyper) {
  int code = tvmopt_open_list(list);
  if (code) return code;
  if (!tvmopt_cpu_fits()) return TVMOPT_UNSUPPORTED_CPU;
  double scale = list->loss_scale;
  if (!(list->max_grad_norm >= 0) || !(scale == 0 || (scale >= 0x1p-126 && scale <= 0x1p126))) return TVMOPT_BAD_OPTION;
  int64_t bookkeeping = (int64_t)list->count * (TVMOPT_BOOKKEEPING / 8), needed = bookkeeping, matrices = 0;
  for (size_t i = 0; list->culprit = i, i < list->count; i++)
    if (list->tensors[i].grad && (code = check_tensor(kernel, &list->tensors[i], &list->options, &needed, &matrices)))
      return code;
  int64_t *workspace = list->options.workspace;
  if (list->options.workspace_bytes / 8 < (uint64_t)(needed + matrices / 8)) return TVMOPT_SMALL_WORKSPACE;
  if (!needed) return TVMOPT_OK;
  if (!tvmopt_aligned(workspace)) return TVMOPT_BAD_POINTER;
  plan p = {list, (member *)workspace, workspace + bookkeeping, workspace + needed, 0};
  if ((code = enrol(kernel, &p, hyper)) || (code = add_tables(&p))) return code;
  list->grad_norm = NAN;
  if (p.skipped || run_gated(&p)) return TVMOPT_SKIPPED;
  for (size_t i = 0; i < list->count; i++) {
    const member *each = &p.members[i];
    tvmopt_tensor *tensor = &list->tensors[i];
    if (each->kernel)
      tvmopt_write_clock(each->kernel->form, tensor->state, &tensor->step, TVMOPT_POINTER(each->job[TVMOPT_CLOCK]));
  }
  share_scalars(kernel, &p);
  return TVMOPT_OK;
}

/* Checks one tensor and, with `commit`, swaps its weights. Its job and clock go in the workspace. */
static int swap_tensor(const tvmopt_handle *kernel, tvmopt_list *list, const void *hyper, int64_t training, int commit) {
  tvmopt_tensor tensor = list->tensors[list->culprit];
  const tvmopt_handle *own = kernel;
  int code = tvmopt_open_tensor(&own, &tensor);
  if (code || !own->form->mode_word) return code;
  const tvmopt_form *form = own->form;
  tvmopt_range weight = tvmopt_range_of(tensor.weight, tensor.rows * tensor.width, form->weight_size, 1);
  tvmopt_call call = {.options = list->options, .job = list->options.workspace};
  if (form->mode != TVMOPT_MODE_DENSE || !tvmopt_options_fit(form, &call.options)) return TVMOPT_BAD_OPTION;
  if (!(hyper = hyper_of(kernel, &tensor, hyper)) || tvmopt_misplaced(&weight)) return TVMOPT_BAD_POINTER;
  if (call.options.workspace_bytes / 8 < (size_t)form->kernel->words + TVMOPT_SCALARS + form->scalar_count)
    return TVMOPT_SMALL_WORKSPACE;
  if (!tvmopt_aligned(call.job)) return TVMOPT_BAD_POINTER;
  double *values = (double *)call.job + TVMOPT_SLOTS + form->slot_count;
  own->read(hyper, values);
  if (tvmopt_refused_hyper(form, values) >= 0) return TVMOPT_BAD_HYPER;
  if (!commit) return TVMOPT_OK;
  tensor.grad = tensor.weight; /* only ever prefetched */
  describe(form, &tensor, &call);
  call.clock = (double *)call.job + form->kernel->words;
  call.options.position += list->culprit;
  locate_state(form, &tensor, &call);
  tvmopt_write_job(form, &call, call.shape.rows, call.job);
  tvmopt_default_threads(&call.options);
  tvmopt_team team = tvmopt_team_for(form, &call.options);
  tvmopt_run_on(&team, form->kernel, TVMOPT_SWAP, call.job, 1, TVMOPT_POINTER(training));
  tvmopt_write_clock(form, tensor.state, &tensor.step, call.clock); /* it is the copy's count that grows */
  return TVMOPT_OK;
}

int tvmopt_list_swap(const tvmopt_handle *kernel, tvmopt_list *list, const void *hyper, int training) {
  int code = tvmopt_open_list(list);
  if (!code && !tvmopt_cpu_fits()) return TVMOPT_UNSUPPORTED_CPU;
  for (int commit = 0; !code && commit < 2; commit++)
    for (list->culprit = 0; list->culprit < list->count; list->culprit++)
      if ((code = swap_tensor(kernel, list, hyper, training, commit))) break;
  return code;
}
