// A stand-in for hipCUB's sum over a block of threads, which vLLM's kernels use and pip does not have.
// It adds in the order of rocPRIM 5.3's block_reduce: a tree over each wave, nearest lanes first, and then the same
// tree over the waves' sums.
#pragma once
#include <hip/hip_runtime.h>

namespace hipcub {

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Max;

template <class T, int Threads> struct BlockReduce {
  struct TempStorage { T waves[Threads / 64]; };
  TempStorage& storage;
  __device__ BlockReduce(TempStorage& shared) : storage(shared) {}

  // Only the first `valid` lanes hold a term.
  template <int Lanes, class Op> static __device__ T tree(T x, Op op, int valid) {
    for (int step = 1; step < Lanes; step *= 2) {
      T other = __shfl_down(x, step, Lanes);
      if (int(threadIdx.x % Lanes) + step < valid) x = op(x, other);
    }
    return x;
  }

  // Only thread 0's result is the whole sum.
  template <class Op> __device__ T Reduce(T x, Op op, int valid) {
    int thread = threadIdx.x;
    x = tree<64>(x, op, valid - thread / 64 * 64);
    if (thread % 64 == 0) storage.waves[thread / 64] = x;
    __syncthreads();
    return thread < Threads / 64 ? tree<Threads / 64>(storage.waves[thread], op, (valid + 63) / 64) : x;
  }
};

}  // namespace hipcub
