// A stand-in for HIP's bfloat16 types, which vLLM's fused kernel uses and Triton's wheel lacks.
// It is the compiler's own __bf16, which rounds to nearest even, under HIP's names.
#pragma once
#include <hip/hip_runtime.h>

struct __hip_bfloat16 { __bf16 value; };
struct __hip_bfloat162 { __hip_bfloat16 x, y; };

__device__ inline float __bfloat162float(__hip_bfloat16 a) { return a.value; }
__device__ inline __hip_bfloat16 __float2bfloat16(float a) { return {static_cast<__bf16>(a)}; }

__device__ inline float2 __bfloat1622float2(__hip_bfloat162 a) {
  return {__bfloat162float(a.x), __bfloat162float(a.y)};
}
__device__ inline __hip_bfloat162 __float22bfloat162_rn(float2 a) {
  return {__float2bfloat16(a.x), __float2bfloat16(a.y)};
}
__device__ inline void operator+=(__hip_bfloat162& a, __hip_bfloat162 b) {
  a = __float22bfloat162_rn(__bfloat1622float2(a) + __bfloat1622float2(b));
}
__device__ inline void operator*=(__hip_bfloat162& a, __hip_bfloat162 b) {
  a = __float22bfloat162_rn(__bfloat1622float2(a) * __bfloat1622float2(b));
}
