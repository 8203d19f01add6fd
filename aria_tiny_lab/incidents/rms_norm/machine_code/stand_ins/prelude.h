// A stand-in for clang's __clang_hip_runtime_wrapper.h, which Zig leaves out. It defines HIP's keywords, and declares
// the mathematical functions that the other headers name.
#pragma once
#define __CLANG_HIP_RUNTIME_WRAPPER_INCLUDED__ 1
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>  // before HIP, whose macro __local is also a name in libc++'s deque
#include <sstream>

// The reciprocal root is AMD's own, from the device library ocml.bc.
extern "C" __device__ float __ocml_rsqrt_f32(float);
static __device__ inline float rsqrtf(float x) { return __ocml_rsqrt_f32(x); }
static __device__ inline int min(int a, int b) { return a < b ? a : b; }

// The rest are named by the headers and never called, so they have no bodies.
// A call would compile to s_swappc_b64, which the interpreter refuses.
#define NAMED(name) __device__ double name(double); __device__ float name##f(float);
NAMED(acos) NAMED(acosh) NAMED(asin) NAMED(asinh) NAMED(atan) NAMED(atanh) NAMED(ceil) NAMED(cosh)
NAMED(exp2) NAMED(expm1) NAMED(floor) NAMED(sin) NAMED(sinh) NAMED(tan) NAMED(tanh)
#undef NAMED
__device__ float powf(float, float), __logf(float), __ocml_exp_f32(float);
__device__ double abs(double);
__device__ bool isnan(float), isnan(double);
__device__ _Float16 __ocml_sin_f16(_Float16), __ocml_ceil_f16(_Float16), __ocml_floor_f16(_Float16);
__device__ _Float16 __ocml_exp_f16(_Float16), __ocml_log_f16(_Float16);
