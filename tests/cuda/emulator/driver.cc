// A stand-in for NVIDIA's driver, with two GPUs. Work runs as late as its streams allow, and memory is freed
// as early, so that a missing dependency shows. A module's image is the path of a CPU build of its source.
#include <dlfcn.h>
#include <stdio.h>

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "machine.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_BINARY = 209 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500, LAUNCH_FAILED = 719 };

struct Stream;
struct Mark {
  Stream *stream;
  uint64_t issued;
};
struct Work {
  std::function<void()> run;
  Mark after;
  bool eager;
};
struct Stream {
  int device;
  uint64_t issued, done;
  std::deque<Work> pending;
};
struct Function {
  std::string name;
  void (*call)(void **);
  const int *sizes;
  int device;
};
struct Module {
  void *library;
  int device;
  std::map<std::string, Function> functions;
};

static std::map<std::pair<int, void *>, Stream> streams;
static std::map<uint64_t, uint64_t> allocations;
static std::vector<int> contexts;
static uint64_t used = 256;

extern "C" {
int64_t waits, launches, products, last_stream, capturing, capability = 90;
}

static void step(Stream &stream) {
  Work work = stream.pending.front();
  stream.pending.pop_front();
  running_device = stream.device, running = "a copy";
  if (work.run) work.run();
  stream.done++;
}

static void free_early() {
  for (auto &[key, stream] : streams)
    while (!stream.pending.empty() && stream.pending[0].eager) {
      Mark after = stream.pending[0].after;
      if (after.stream && after.stream->done < after.issued) break;
      step(stream);
    }
}

static void advance(Mark until) {
  while (until.stream && until.stream->done < until.issued) {
    uint64_t done = until.stream->done;
    advance(until.stream->pending[0].after);
    if (until.stream->done == done) step(*until.stream);
    free_early();
  }
}

static Stream &stream_of(void *handle) {
  Stream &stream = streams[{contexts.back(), handle}];
  stream.device = contexts.back();
  return stream;
}

static int enqueue(void *handle, Work work) {
  if (contexts.empty()) return INVALID_CONTEXT;
  stream_of(handle).pending.push_back(work);
  stream_of(handle).issued++;
  free_early();
  return 0;
}

static int finish(Stream &stream) {
  mprotect(arena, ARENA, PROT_READ | PROT_WRITE);
  advance({&stream, stream.issued});
  mprotect(arena, ARENA, PROT_NONE);
  return fault.empty() ? 0 : LAUNCH_FAILED;
}

static bool checked(uint64_t address, uint64_t size) {
  if (!owned(address, size)) report("access outside an allocation");
  return owned(address, size);
}

static void set_owner(uint64_t address, uint64_t size, int owner) {
  for (uint64_t i = 0; i < size; i++) shadows[address - (uint64_t)arena + i].owner = owner;
}

extern "C" {
// Finishes all work, forgets all memory, and returns what went wrong.
const char *reset() {
  static std::string last;
  for (auto &[key, stream] : streams) finish(stream);
  if (!contexts.empty()) report("a context left current");
  madvise(shadows, used * sizeof(Shadow), MADV_DONTNEED);
  allocations.clear(), contexts.clear();
  used = 256, capturing = 0, capability = 90;
  last = fault, fault = "";
  return last.c_str();
}
uint64_t live_allocations() { return allocations.size(); }
uint64_t wide_access_count() { return wide_accesses; }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12020, 0; }
int cuGetErrorString(int status, const char **text) {
  return *text = status == LAUNCH_FAILED ? fault.c_str() : status == OUT_OF_MEMORY ? "out of memory" : "refused", 0;
}
int cuDeviceGet(int *device, int index) { return *device = index, index < 2 ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int) { return snprintf(name, size, "emulator"), 0; }
int cuDeviceGetAttribute(int *value, int key, int) {
  std::map<int, int> known = {{16, 2}, {39, 256}, {75, capability / 10}, {76, capability % 10}};
  return *value = known[key], *value || key == 76 ? 0 : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(int64_t *context, int device) { return *context = 1 + device, 0; }
int cuCtxPushCurrent_v2(int64_t context) { return contexts.push_back(context - 1), 0; }
int cuCtxPopCurrent_v2(void **) { return contexts.empty() ? INVALID_CONTEXT : (contexts.pop_back(), 0); }
int cuCtxGetDevice(int *device) { return contexts.empty() ? INVALID_CONTEXT : (*device = contexts.back(), 0); }

int cuStreamIsCapturing(void *, int *status) { return *status = capturing, 0; }
int cuStreamSynchronize(void *stream) { return waits++, finish(stream_of(stream)); }
int cuEventCreate(Mark **event, unsigned) { return *event = new Mark(), 0; }
int cuEventRecord(Mark *event, void *stream) { return *event = {&stream_of(stream), stream_of(stream).issued}, 0; }
int cuStreamWaitEvent(void *stream, Mark *event, unsigned) { return enqueue(stream, {nullptr, *event, true}); }

int cuMemAllocAsync(uint64_t *address, uint64_t size, void *) {
  if (contexts.empty()) return INVALID_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > ARENA / 2 || used + size + 4096 > ARENA) return OUT_OF_MEMORY;
  allocations[*address = (uint64_t)arena + used] = size;
  set_owner(*address, size, 1 + contexts.back());
  used += (size / 256 + 2) * 256;
  return 0;
}
int cuMemFreeAsync(uint64_t address, void *stream) {
  if (!allocations.count(address)) return INVALID_VALUE;
  auto run = [=] { set_owner(address, allocations[address], 0), allocations.erase(address); };
  return enqueue(stream, {run, {}, true});
}
int cuMemsetD8Async(uint64_t address, unsigned char byte, uint64_t size, void *stream) {
  return enqueue(stream, {[=] { checked(address, size) && memset((void *)address, byte, size); }});
}
int cuMemcpyHtoDAsync_v2(uint64_t to, const char *from, uint64_t size, void *stream) {
  std::string staged(from, size);
  waits += size > 1 << 16;
  return enqueue(stream, {[=] { checked(to, size) && memcpy((void *)to, staged.data(), size); }});
}
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, uint64_t size, void *stream) {
  waits++;
  return enqueue(stream, {[=] { checked(from, size) && memcpy(to, (void *)from, size); }});
}
int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, uint64_t size, void *stream) {
  return enqueue(stream, {[=] { checked(from, size) && checked(to, size) && memcpy((void *)to, (void *)from, size); }});
}

int cuModuleLoadData(Module **module, const char *image) {
  void *library = image[0] == '/' ? dlopen(image, RTLD_NOW) : nullptr;
  return library ? (*module = new Module{library, contexts.back()}, 0) : NO_BINARY;
}
int cuModuleGetFunction(Function **found, Module *module, const char *name) {
  auto symbol = [&](const char *suffix) { return dlsym(module->library, (std::string(name) + suffix).c_str()); };
  *found = &module->functions[name];
  if (!(*found)->call) **found = {name, (void (*)(void **))symbol("_call"), (int *)symbol("_sizes"), module->device};
  return (*found)->call ? 0 : NOT_FOUND;
}
int cuLaunchKernel(Function *function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void *stream, void **arguments, void **) {
  if (contexts.empty() || function->device != contexts.back()) return INVALID_HANDLE;
  std::vector<std::string> copies;
  int total = 0;
  for (const int *size = function->sizes; *size; total += *size++) copies.emplace_back((char *)*arguments++, *size);
  if (!blocks || !threads || threads % 32 || threads > 1024 || total > 4096) return INVALID_VALUE;
  launches++, last_stream = (int64_t)stream;
  return enqueue(stream, {[=]() mutable {
    std::vector<void *> pointers;
    for (std::string &copy : copies) pointers.push_back(copy.data());
    running = function->name.c_str();
    run_grid(function->call, pointers.data(), blocks, threads);
  }});
}
}

#include "blas.h"
