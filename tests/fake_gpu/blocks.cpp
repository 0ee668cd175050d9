// Runs the blocks of a launch on one CPU thread.
//
// Blocks run sequentially, in reverse order. The threads of a block are coroutines. Each warp runs
// to its next barrier before the next warp starts.
#include <csetjmp>
#include <cstring>
#include <ucontext.h>

#include "races.h"

constexpr int WARP_SIZE = 32;
constexpr int GUARD_BYTES = 4096;  // Follow a block's shared memory, to detect overflows.

struct GridIndex { unsigned x, y; };
extern "C" {
GridIndex threadIdx, blockIdx;
alignas(16) char shared[1 << 18];
}

enum ThreadState { READY, AT_WARP_BARRIER, AT_BARRIER, DONE };
static struct Thread {
  jmp_buf resume_point;
  ThreadState state;
  char shuffle_value[8];
  char stack[1 << 16];
} threads[1024];
static jmp_buf scheduler;
static void (*kernel)(char*, int, int);
static struct { char* workspace; int step_offset, batch_size; } arguments;

static void yield_to_scheduler(ThreadState state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].resume_point)) _longjmp(scheduler, 1);
}

static bool is_thread_stack(uintptr_t address) {
  return address - (uintptr_t)threads < sizeof threads;
}

static bool is_shared_memory(uintptr_t address) {
  return address - (uintptr_t)shared < sizeof shared;
}

extern "C" void __syncthreads() { yield_to_scheduler(AT_BARRIER); }
extern "C" void __syncwarp() { yield_to_scheduler(AT_WARP_BARRIER); }

extern "C" void swap_with_lane(void* value, int size, int lane_mask) {
  memcpy(threads[threadIdx.x].shuffle_value, value, size);
  yield_to_scheduler(READY);  // Every lane writes before any lane reads.
  memcpy(value, threads[threadIdx.x ^ lane_mask].shuffle_value, size);
  yield_to_scheduler(READY);  // Every lane reads before the next shuffle writes.
}

static void run_thread_loop() {
  for (;;) {
    yield_to_scheduler(DONE);
    kernel(arguments.workspace, arguments.step_offset, arguments.batch_size);
  }
}

static void resume_thread(unsigned index) {
  threadIdx.x = index;
  if (!_setjmp(scheduler)) _longjmp(threads[index].resume_point, 1);
}

static void create_thread(unsigned index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = threads[index].stack;
  context.uc_stack.ss_size = sizeof threads[index].stack;
  makecontext(&context, run_thread_loop, 0);
  threadIdx.x = index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns whether any of the threads was waiting at a barrier of this kind.
static bool release_threads(ThreadState barrier, int first_thread, int count) {
  bool has_released = false;
  for (int index = first_thread; index < first_thread + count; index++) {
    if (threads[index].state != barrier) continue;
    threads[index].state = READY;
    has_released = true;
  }
  return has_released;
}

// Runs the warp until each of its threads is at the block's barrier or has returned.
static void run_warp(int first_thread) {
  clock_time++;
  bool has_resumed;
  do {
    has_resumed = false;
    for (int index = first_thread; index < first_thread + WARP_SIZE; index++) {
      if (threads[index].state != READY) continue;
      resume_thread(index);
      has_resumed = true;
    }
  } while (has_resumed || release_threads(AT_WARP_BARRIER, first_thread, WARP_SIZE));
}

extern "C" int launch_kernel(void* function, int block_count, int replica_count, int thread_count,
                             int shared_bytes, char* workspace, int step_offset, int batch_size) {
  static int created_thread_count;
  while (created_thread_count < thread_count) create_thread(created_thread_count++);
  kernel = (decltype(kernel))function;
  arguments = {workspace, step_offset, batch_size};
  status = SUCCESS;
  launch_time = clock_time + 1;
  for (int block = block_count * replica_count - 1; block >= 0; block--) {
    blockIdx.x = block % block_count;
    blockIdx.y = block / block_count;
    block_time = clock_time + 1;
    memset(shared, 0xFF, shared_bytes + GUARD_BYTES);
    for (int index = 0; index < thread_count; index++) threads[index].state = AT_BARRIER;
    while (release_threads(AT_BARRIER, 0, thread_count)) {
      barrier_time = clock_time + 1;
      for (int first_thread = 0; first_thread < thread_count; first_thread += WARP_SIZE)
        run_warp(first_thread);
    }
    for (int offset = shared_bytes; offset < shared_bytes + GUARD_BYTES; offset++)
      if (shared[offset] != (char)0xFF) return SHARED_MEMORY_OVERFLOW;
  }
  return status;
}
