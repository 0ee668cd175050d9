// Detects data races. Kernels are compiled with -fsanitize=thread, whose hooks are defined here.
//
// A clock advances whenever a warp starts to run. An earlier access is concurrent with the present
// one if it came from another block of this launch, or from another warp since the last barrier.
#include <cstdint>
#include <unordered_map>

enum Status { SUCCESS, SHARED_MEMORY_OVERFLOW, RACE_BETWEEN_BLOCKS, RACE_BETWEEN_WARPS };
static Status status;
static uint32_t clock_time, launch_time, block_time, barrier_time;

constexpr uintptr_t PAGE_BYTES = 4096;
struct AccessTimes { uint32_t write, read; };
struct ShadowPage { AccessTimes bytes[PAGE_BYTES]; };
static std::unordered_map<uintptr_t, ShadowPage> shadow_pages;

static bool is_thread_stack(uintptr_t address);
static bool is_shared_memory(uintptr_t address);

static AccessTimes& get_access_times(uintptr_t address) {
  static struct { uintptr_t number; ShadowPage* page; } cache[256];
  uintptr_t number = address / PAGE_BYTES;
  auto& entry = cache[number % 256];
  if (entry.number != number) entry = {number, &shadow_pages[number]};
  return entry.page->bytes[address % PAGE_BYTES];
}

static Status find_race(uint32_t time, bool is_shared) {
  if (barrier_time <= time && time < clock_time) return RACE_BETWEEN_WARPS;
  return !is_shared && launch_time <= time && time < block_time ? RACE_BETWEEN_BLOCKS : SUCCESS;
}

static void record_access(void* pointer, size_t size, bool is_write) {
  uintptr_t address = (uintptr_t)pointer;
  if (is_thread_stack(address)) return;
  bool is_shared = is_shared_memory(address);
  for (size_t offset = 0; offset < size; offset++) {
    AccessTimes& times = get_access_times(address + offset);
    Status write_race = find_race(times.write, is_shared);
    Status read_race = find_race(times.read, is_shared);
    if (write_race) status = write_race;
    if (is_write && read_race) status = read_race;
    if (is_write) times.write = clock_time;
    else if (!read_race) times.read = clock_time;  // A later write must see a concurrent read.
  }
}

#define DEFINE_HOOKS(size) \
  void __tsan_read##size(void* pointer) { record_access(pointer, size, false); } \
  void __tsan_write##size(void* pointer) { record_access(pointer, size, true); }

extern "C" {
DEFINE_HOOKS(1) DEFINE_HOOKS(2) DEFINE_HOOKS(4) DEFINE_HOOKS(8) DEFINE_HOOKS(16)
void __tsan_read_range(void* pointer, size_t size) { record_access(pointer, size, false); }
void __tsan_write_range(void* pointer, size_t size) { record_access(pointer, size, true); }
void __tsan_init() {}
}
