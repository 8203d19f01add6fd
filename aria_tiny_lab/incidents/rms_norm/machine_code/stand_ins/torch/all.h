// A stand-in for torch/all.h. The kernels need only its two 16-bit types.
// Under NDEBUG torch declares the __assert_fail of glibc, which clashes with that of the musl headers used here.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#pragma pop_macro("NDEBUG")
#include <cassert>
