// Runs a kernel's threads as fibers, one cluster at a time, in the orders least kind to a kernel with a race.
// Whatever the kernel does wrong ends the launch with a message. The caller makes one launch at a time.

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fiber.h"
#define NV_HOST_LIBRARY
#include "host.h"

using namespace nv::host;
Index nv::host::threadIdx, nv::host::blockIdx, nv::host::blockDim, nv::host::gridDim;
unsigned char* nv::host::shared_memory;

struct Range { size_t start, bytes; };

// As `_Launch` in target.py.
struct Launch {
  void (*entry)(const void*);
  const void* parameters;
  const Range* storages;
  unsigned storage_count, blocks, threads, cluster, shared_bytes, overlaps;
  char message[256];
};

namespace {

enum Status { DONE, FAULT, BAD_INDEX };
constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_CLUSTER = 16;
constexpr size_t STACK_BYTES = 256 << 10, SHARED_BYTES = 1 << 20, GUARD_BYTES = 64 << 10;
constexpr unsigned char POISON = 0xff;  // NaN in every floating type

struct Copy { void* to; const void* from; int bytes; unsigned group; };

struct Thread {
  Fiber fiber;
  unsigned char* stack;  // null until it starts
  unsigned index, rank;
  const char* waiting_at;
  unsigned offered, lane_mask, received;  // of its shuffle
  float* sums;                            // of its multiplication of tiles
  const unsigned *left, *right;
  bool overlaps;                          // whether the kernel before may still be running
  unsigned arrivals, waits;               // at the cluster's barrier
  Copy* copies;                           // started, and not yet waited for
  unsigned copy_count, copy_capacity, groups;
};

struct Barrier { unsigned arrived; void* call_site; };

struct Block {
  unsigned char *mapping, *shared;
  Barrier barrier, warps[MAX_THREADS / WARP];
  unsigned waits;         // the most cluster barriers that one of its threads has passed
  unsigned waits_needed;  // to outlive every read by a peer
};

Launch* launch;
Thread threads[MAX_CLUSTER * MAX_THREADS], *self;
Block blocks[MAX_CLUSTER];
unsigned first_block, cluster_threads, cluster_arrived, cluster_phase;
Fiber scheduler;
sigjmp_buf escape;
pthread_t launcher;

// Last in, first out: a warp that a shuffle releases runs on, as far ahead of the others as it can.
Thread* ready[MAX_CLUSTER * MAX_THREADS];
unsigned ready_count;
unsigned long long random_state;

// A thread that never waits hands its stack to the next, so a kernel without barriers uses one.
unsigned char *stacks[MAX_CLUSTER * MAX_THREADS], *free_stacks[MAX_CLUSTER * MAX_THREADS];
unsigned stack_count, free_count;

[[noreturn]] void fail(Status status, const char* format, ...) {
  int used = snprintf(launch->message, sizeof launch->message, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->message + used, sizeof launch->message - used, format, arguments);
  va_end(arguments);
  siglongjmp(escape, status);
}

unsigned random_below(unsigned n) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * n >> 32;
}

void release(Thread* first, unsigned count) {
  Thread** added = ready + ready_count;
  for (unsigned i = 0; i < count; ++i) {
    unsigned place = random_below(i + 1);
    added[i] = added[place];
    added[place] = first + i;
    first[i].waiting_at = nullptr;
  }
  ready_count += count;
}

void suspend() { switch_fiber(&self->fiber, &scheduler); }

// Whether the caller is the last of `count` threads to arrive.
bool arrive(Barrier& barrier, unsigned count, void* call_site, const char* name) {
  if (barrier.arrived && barrier.call_site != call_site) fail(FAULT, "threads diverged to different calls of %s", name);
  self->waiting_at = name;
  barrier = {(barrier.arrived + 1) % count, call_site};
  return barrier.arrived == 0;
}

void thread_body() {
  launch->entry(launch->parameters);
  if (self->overlaps) fail(FAULT, "ends without having waited for the previous kernel");
  free_stacks[free_count++] = self->stack;
  suspend();
}

void start(Thread* thread) {
  if (!free_count) {
    unsigned char* stack = map_guarded(STACK_BYTES, GUARD_BYTES);
    if (!stack) fail(FAULT, "the emulator has no memory for another thread's stack");
    free_stacks[free_count++] = stacks[stack_count++] = stack;
  }
  thread->stack = free_stacks[--free_count];
  // Stacks that all began at one offset in a page would evict each other from the processor's cache.
  prepare_fiber(&thread->fiber, thread->stack, STACK_BYTES - free_count % 61 * 64, thread_body);
}

void enter(Thread* thread) {
  self = thread;
  threadIdx.x = thread->index;
  blockIdx.x = first_block + thread->rank;
  shared_memory = blocks[thread->rank].shared;
}

void reset_block(unsigned rank) {
  Block& block = blocks[rank];
  unsigned char* mapping = block.mapping ? block.mapping : map_guarded(SHARED_BYTES, 16 * SHARED_BYTES);
  if (!mapping) fail(FAULT, "the emulator has no memory for a block's shared memory");
  // It ends at the guard, so that a direct access past the end faults.
  unsigned bytes = (launch->shared_bytes + 15) / 16 * 16;
  block = {mapping, mapping + SHARED_BYTES - bytes};
  memset(block.shared - 1024, POISON, bytes + 1024);
  for (unsigned i = 0; i < launch->threads; ++i) {
    Thread& thread = threads[rank * launch->threads + i];
    thread.stack = nullptr;
    thread.index = i;
    thread.rank = rank;
    thread.overlaps = launch->overlaps;
    thread.arrivals = thread.waits = thread.copy_count = thread.groups = 0;
  }
}

void run_cluster() {
  for (unsigned rank = 0; rank < launch->cluster; ++rank) reset_block(rank);
  cluster_arrived = cluster_phase = 0;
  release(threads, cluster_threads);
  while (ready_count) {
    enter(ready[--ready_count]);
    if (!self->stack) start(self);
    switch_fiber(&scheduler, &self->fiber);
  }
  for (Thread* thread = threads; thread < threads + cluster_threads; ++thread) {
    if (!thread->waiting_at) continue;
    enter(thread);
    fail(FAULT, "waits at %s, which other threads never reach", thread->waiting_at);
  }
  for (unsigned rank = 0; rank < launch->cluster; ++rank) {
    enter(threads + rank * launch->threads);
    if (blocks[rank].waits < blocks[rank].waits_needed) fail(FAULT, "may have exited when a peer reads its shared memory");
    for (int i = 1; i <= 1024 && launch->shared_bytes; ++i)
      if (shared_memory[-i] != POISON) fail(FAULT, "the block wrote before the start of its shared memory");
  }
}

bool within(const void* address, int bytes, size_t start, size_t size) {
  size_t offset = (size_t)address - start;
  return offset <= size && offset + bytes <= size;
}

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
struct sigaction previous_actions[NSIG];

void on_signal(int signal) {
  if (!pthread_equal(pthread_self(), launcher)) {
    sigaction(signal, &previous_actions[signal], nullptr);  // not ours: it recurs, and meets its own handler
    return;
  }
  fail(FAULT, signal == SIGFPE                        ? "integer division by zero, or its overflow"
            : signal == SIGILL || signal == SIGTRAP ? "a misaligned pointer, or an index outside a local array"
                                                    : "a direct access outside shared memory, or a stack overflow");
}

}  // namespace

void nv::host::check(const void* address, int bytes, int spaces) {
  if ((size_t)address & (bytes - 1)) fail(FAULT, "misaligned access of %d bytes at %p", bytes, address);
  if (spaces & LOCAL && within(address, bytes, (size_t)self->stack, STACK_BYTES)) return;
  if (spaces & SHARED && within(address, bytes, (size_t)shared_memory, launch->shared_bytes)) return;
  const Range* nearest = nullptr;
  auto distance = [&](const Range* range) { return labs((size_t)address - range->start - range->bytes / 2); };
  for (const Range* range = launch->storages; range < launch->storages + launch->storage_count; ++range) {
    if (spaces & GLOBAL && within(address, bytes, range->start, range->bytes)) {
      if (self->overlaps && !(spaces & EARLY)) fail(FAULT, "accesses global memory before it has waited for the previous kernel");
      return;
    }
    if (!nearest || distance(range) < distance(nearest)) nearest = range;
  }
  Range shared = {(size_t)shared_memory, launch->shared_bytes};
  if (!nearest || !(spaces & GLOBAL) || distance(&shared) < distance(nearest)) nearest = &shared;
  fail(FAULT, "out of bounds: %d bytes at offset %ld of %s of %zu bytes", bytes, (size_t)address - nearest->start,
       nearest == &shared ? "shared memory" : "the nearest storage,", nearest->bytes);
}

void nv::let_next_kernel_start() {
  if (self->overlaps) fail(FAULT, "lets the next kernel start before it has waited for the previous one");
}
void nv::wait_for_previous_kernel() { self->overlaps = false; }

void nv::host::copy(void* to, int to_spaces, const void* from, int from_spaces, int bytes) {
  check(from, bytes, from_spaces);
  check(to, bytes, to_spaces);
  memmove(to, from, bytes);
}

// The copy may land at any time until its wait, so until then the destination holds neither value.
void nv::host::copy_async(void* shared, const void* global, int bytes) {
  check(global, bytes, GLOBAL);
  check(shared, bytes, SHARED);
  memset(shared, POISON, bytes);
  if (self->copy_count == self->copy_capacity) {
    void* grown = realloc(self->copies, (2 * self->copy_capacity + 8) * sizeof(Copy));
    if (!grown) fail(FAULT, "the emulator has no memory for another pending copy");
    self->copies = (Copy*)grown;
    self->copy_capacity = 2 * self->copy_capacity + 8;
  }
  self->copies[self->copy_count++] = {shared, global, bytes, self->groups};
}

void nv::commit() { ++self->groups; }

void nv::host::wait(int pending) {
  unsigned kept = 0;
  for (Copy* copy = self->copies; copy < self->copies + self->copy_count; ++copy) {
    if (copy->group + pending < self->groups) memcpy(copy->to, copy->from, copy->bytes);
    else self->copies[kept++] = *copy;
  }
  self->copy_count = kept;
}

unsigned nv::shuffle_xor(unsigned x, int mask) {
  if ((unsigned)mask >= WARP) fail(FAULT, "shuffle_xor with mask %d", mask);
  self->offered = x;
  self->lane_mask = mask;
  if (arrive(blocks[self->rank].warps[self->index / WARP], WARP, __builtin_return_address(0), "shuffle_xor")) {
    Thread* lanes = self - self->index % WARP;
    for (unsigned lane = 0; lane < WARP; ++lane) lanes[lane].received = lanes[lane ^ lanes[lane].lane_mask].offered;
    release(lanes, WARP);
  }
  suspend();
  return self->received;
}

bool nv::any_lane(bool condition) {
  self->offered = condition;
  if (arrive(blocks[self->rank].warps[self->index / WARP], WARP, __builtin_return_address(0), "any_lane")) {
    Thread* lanes = self - self->index % WARP;
    unsigned any = 0;
    for (unsigned lane = 0; lane < WARP; ++lane) any |= lanes[lane].offered;
    for (unsigned lane = 0; lane < WARP; ++lane) lanes[lane].received = any;
    release(lanes, WARP);
  }
  suspend();
  return self->received;
}

unsigned nv::permute_bytes(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = low | (unsigned long long)high << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// `fragments.cuh` says which lane holds what. The last lane to arrive does the work of all.
void nv::multiply_tiles(bool bfloat, float* c, const unsigned* a, const unsigned* b) {
  self->sums = c, self->left = a, self->right = b;
  if (arrive(blocks[self->rank].warps[self->index / WARP], WARP, __builtin_return_address(0), "multiply_tiles")) {
    Thread* lanes = self - self->index % WARP;
    auto half = [&](unsigned word, int i) {
      const unsigned short bits = word >> 16 * i;
      return bfloat ? bit_cast<float>((unsigned)bits << 16) : half_to_float(bits);
    };
    float left[16][16], right[16][8];
    for (unsigned lane = 0; lane < WARP; ++lane)
      for (int i = 0; i < 8; ++i) {
        const int g = lane / 4, depth = lane % 4 * 2 + i % 2;
        left[g + i / 2 % 2 * 8][depth + i / 4 * 8] = half(lanes[lane].left[i / 2], i % 2);
        if (i < 4) right[depth + i / 2 * 8][g] = half(lanes[lane].right[i / 2], i % 2);
      }
    for (int row = 0; row < 16; ++row) {
      float sums[8] = {};
      for (int depth = 0; depth < 16; ++depth)
        for (int column = 0; column < 8; ++column) sums[column] += left[row][depth] * right[depth][column];
      for (int column = 0; column < 8; ++column) lanes[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2] += sums[column];
    }
    release(lanes, WARP);
  }
  suspend();
}

void nv::sync_block() {
  if (arrive(blocks[self->rank].barrier, launch->threads, __builtin_return_address(0), "sync_block"))
    release(self - self->index, launch->threads);
  suspend();
}

static const char CLUSTER_WAIT[] = "cluster_wait";

void nv::cluster_arrive() {
  if (self->arrivals++ != self->waits) fail(FAULT, "cluster_arrive twice without cluster_wait");
  if (++cluster_arrived < cluster_threads) return;
  cluster_arrived = 0;
  ++cluster_phase;
  for (unsigned i = 0, offset = random_below(cluster_threads); i < cluster_threads; ++i) {
    Thread* thread = threads + (i + offset) % cluster_threads;
    if (thread->waiting_at == CLUSTER_WAIT) release(thread, 1);
  }
}

void nv::cluster_wait() {
  if (self->arrivals != ++self->waits) fail(FAULT, "cluster_wait without cluster_arrive");
  if (cluster_phase < self->waits) {
    self->waiting_at = CLUSTER_WAIT;
    suspend();
  }
  blocks[self->rank].waits = self->waits > blocks[self->rank].waits ? self->waits : blocks[self->rank].waits;
}

// Judged by the barriers and not by the order that happened: the peer must wait for the reader's next arrival.
unsigned nv::load_peer(const unsigned* shared, unsigned rank) {
  check(shared, sizeof *shared, SHARED);
  if (rank >= launch->cluster) fail(FAULT, "load_peer from block %u of a cluster of %u", rank, launch->cluster);
  Block& peer = blocks[rank];
  if (rank != self->rank) {
    if (!self->waits) fail(FAULT, "load_peer before any cluster_wait, when the peer may not have started");
    if (peer.waits_needed <= self->arrivals) peer.waits_needed = self->arrivals + 1;
  }
  return *(const unsigned*)(peer.shared + ((const unsigned char*)shared - shared_memory));
}

void nv::fail_index() { fail(BAD_INDEX, "index out of range"); }

extern "C" int nvprims_run(Launch* requested) {
  launch = requested;
  launcher = pthread_self();
  threadIdx = blockIdx = {0, 0, 0};
  blockDim = {launch->threads, 1, 1};
  gridDim = {launch->blocks, 1, 1};
  cluster_threads = launch->cluster * launch->threads;
  random_state = ready_count = 0;  // a launch repeats exactly
  memcpy(free_stacks, stacks, stack_count * sizeof *stacks);
  free_count = stack_count;

  static unsigned char signal_stack[256 << 10];  // the fault may be that a fiber's stack is full
  stack_t alternate = {}, previous_stack;
  alternate.ss_sp = signal_stack;
  alternate.ss_size = sizeof signal_stack;
  sigaltstack(&alternate, &previous_stack);
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_ONSTACK;
  for (int signal : SIGNALS) sigaction(signal, &action, &previous_actions[signal]);

  int status = sigsetjmp(escape, 1);
  if (status == DONE) {
    // Backwards from a random one, since blocks have no order to rely on.
    unsigned clusters = launch->blocks / launch->cluster, offset = random_below(clusters);
    for (unsigned i = clusters; i-- > 0;) {
      first_block = (i + offset) % clusters * launch->cluster;
      run_cluster();
    }
  }

  for (int signal : SIGNALS) sigaction(signal, &previous_actions[signal], nullptr);
  sigaltstack(&previous_stack, nullptr);
  return status;
}
