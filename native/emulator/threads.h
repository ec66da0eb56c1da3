// A GPU block on one host thread: a fiber for each GPU thread. A wave's lanes run in turn up to
// their next wave-wide instruction, and each wave runs to the barrier before the next one starts.
#pragma once
#include <sys/mman.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#if !defined(__x86_64__) || !defined(__ELF__)
#include <ucontext.h>
#endif

namespace emulator {

constexpr int kLanes = CKTUNE_WAVE_SIZE;
constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = (256 << 10) + 1088;  // The odd part staggers stacks in the cache.

#if defined(__x86_64__) && defined(__ELF__)

// swapcontext() makes a system call, which would be most of the emulator's time.
extern "C" __attribute__((visibility("hidden"))) void cktune_switch_stack(void** save,
                                                                          void* resume);
asm(R"(.pushsection .text
  .hidden cktune_switch_stack
  .globl cktune_switch_stack
cktune_switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  pop %rax; jmp *%rax
.popsection)");

struct Context {
  void* stack_pointer;

  void prepare(char* stack, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    stack_pointer = frame;
  }
  void switch_to(Context& other) { cktune_switch_stack(&stack_pointer, other.stack_pointer); }
};

#else

struct Context {
  ucontext_t context;

  void prepare(char* stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&context, &other.context); }
};

#endif

struct Launch {
  long long blocks, threads, range_count;
  const unsigned long long* ranges;  // The start and the end of each range that may be touched.
  long long cluster, shared_bytes, dependent;
};

enum class Pause { kWaveInstruction, kBarrier, kFinished };

// The caller runs one grid at a time.
inline struct Machine {
  const Launch* launch;
  void (*kernel)(void* const*);
  void* const* arguments;
  unsigned block, thread;
  uint64_t block_began = 0, interval = 0;  // An interval lasts from one barrier to the next.
  unsigned turn;                           // Counts a wave's pauses.
  Pause pause;
  bool too_early;  // The thread has yet to wait for the kernel that its launch overlaps.
  char fault[256];
  Context scheduler, threads[kMostThreads], *running;
  bool has_waited[kMostThreads];
  unsigned copies[kMostThreads];  // How many copies to shared memory each thread has in flight.
  unsigned wave_barriers[kMostThreads];  // And how many barriers of its wave it has passed.
} machine;

inline unsigned lane() { return machine.thread % kLanes; }

inline void pause(Pause reason) {
  machine.pause = reason;
  machine.running->switch_to(machine.scheduler);
}

inline void wave_barrier() {
  pause(Pause::kWaveInstruction);
  ++machine.wave_barriers[machine.thread];
}

inline void resume(Context& fiber) {
  machine.running = &fiber;
  machine.scheduler.switch_to(fiber);
}

inline void resume_thread(Context& fiber, bool& has_waited) {
  machine.too_early = machine.launch->dependent && !has_waited;
  resume(fiber);
  has_waited = !machine.too_early;
}

// Ends the launch. The fiber is never resumed.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int used =
      snprintf(machine.fault, 64, "block %u, thread %u ", machine.block, machine.thread);
  vsnprintf(machine.fault + used, sizeof machine.fault - used, format, values);
  va_end(values);
  for (;;) pause(Pause::kFinished);
}

inline void run_thread() {
  machine.kernel(machine.arguments);
  if (machine.copies[machine.thread]) fail("ends with a copy to shared memory in flight");
  for (;;) pause(Pause::kFinished);
}

// Runs a wave to its next barrier or its end. Returns a fault, or null.
inline const char* run_wave(unsigned first) {
  do {
    Pause leader{};
    ++machine.turn;
    for (machine.thread = first; machine.thread < first + kLanes; ++machine.thread) {
      resume_thread(machine.threads[machine.thread], machine.has_waited[machine.thread]);
      if (machine.fault[0]) return machine.fault;
      if (machine.thread == first) leader = machine.pause;
      if (machine.pause != leader)
        return "a wave's lanes diverged at a barrier or matrix instruction";
    }
  } while (machine.pause == Pause::kWaveInstruction);
  return nullptr;
}

inline const char* run_block(unsigned block, char* stacks) {
  machine.block = block;
  const unsigned threads = machine.launch->threads;
  for (unsigned i = 0; i < threads; ++i) {
    machine.threads[i].prepare(stacks + i * kStackBytes, run_thread);
    machine.has_waited[i] = false;
    machine.copies[i] = 0;
    machine.wave_barriers[i] = 0;
  }
  machine.block_began = machine.interval + 1;
  do {
    Pause leader{};
    ++machine.interval;
    for (unsigned first = 0; first < threads; first += kLanes) {
      if (const char* fault = run_wave(first)) return fault;
      if (first == 0) leader = machine.pause;
      if (machine.pause != leader) return "a wave ended while another waited at a barrier";
    }
  } while (machine.pause == Pause::kBarrier);
  return nullptr;
}

// Calls run(the first block, stacks) for each set of blocks that are resident together. It gets a
// stack for each of their threads, and one more.
inline const char* run_in_turn(const Launch* launch, void (*kernel)(void* const*),
                               void* const* arguments, unsigned together,
                               const char* (*run)(unsigned, char*)) {
  if (launch->threads % kLanes || launch->threads > kMostThreads)
    return "a block must be whole waves";
  const size_t bytes = (together * launch->threads + 1) * kStackBytes;
  void* stacks = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stacks == MAP_FAILED) return "there is no memory for the threads' stacks";
  machine.launch = launch, machine.kernel = kernel, machine.arguments = arguments;
  machine.fault[0] = 0, machine.too_early = false;
  const char* fault = nullptr;
  for (unsigned first = 0; first < launch->blocks && !fault; first += together)
    fault = run(first, static_cast<char*>(stacks));
  munmap(stacks, bytes);
  return fault;
}

inline const char* run_grid(const Launch* launch, void (*kernel)(void* const*),
                            void* const* arguments) {
  return run_in_turn(launch, kernel, arguments, 1, run_block);
}

}  // namespace emulator
