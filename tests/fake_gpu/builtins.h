// The subset of CUDA that the generated kernels use. blocks.cpp implements it.
#include <cmath>
#include <cstring>

#define __global__
#define __device__
#define __shared__
#define __align__(n)
#define __launch_bounds__(...)

struct GridIndex { unsigned x, y; };
extern "C" {
extern GridIndex threadIdx, blockIdx;
extern char shared[];
void __syncthreads();
void __syncwarp();
void swap_with_lane(void* value, int size, int lane_mask);
}

static unsigned __ballot_sync(unsigned mask, bool) { __syncwarp(); return mask; }
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }

template <class T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  swap_with_lane(&value, sizeof value, lane_mask);
  return value;
}
