// Stacks, and switching between them without a system call where we know the processor.

#include <sys/mman.h>
#include <unistd.h>

// Memory between two regions that fault when touched. Null if there is no room.
static unsigned char* map_guarded(size_t bytes, size_t guard) {
  void* start = mmap(nullptr, bytes + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  unsigned char* memory = (unsigned char*)start + guard;
  return mprotect(memory, bytes, PROT_READ | PROT_WRITE) ? nullptr : memory;
}

#if defined(__x86_64__) && !defined(NV_PORTABLE_FIBERS)

struct Fiber { void** stack_pointer; };

extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// `body` must not return.
static void prepare_fiber(Fiber* fiber, unsigned char* stack, size_t bytes, void (*body)()) {
  void** top = (void**)(stack + bytes);
  top[-2] = (void*)body;  // leaves the stack aligned as a call would
  fiber->stack_pointer = top - 8;
}

#else

#include <ucontext.h>

using Fiber = ucontext_t;

static void switch_fiber(Fiber* from, Fiber* to) { swapcontext(from, to); }

static void prepare_fiber(Fiber* fiber, unsigned char* stack, size_t bytes, void (*body)()) {
  getcontext(fiber);
  fiber->uc_stack.ss_sp = stack;
  fiber->uc_stack.ss_size = bytes;
  makecontext(fiber, body, 0);
}

#endif
