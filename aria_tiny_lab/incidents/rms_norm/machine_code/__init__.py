"""Real GPU kernels with no GPU: compile their source for an AMD chip, and run the machine code in an interpreter.

The kernels' source is AITER's and vLLM's. The interpreter, the launch code and a few stand-in headers are ours, so a
result from here is labelled "interpreted", and is never a GPU run.

Building: `downloads` fetches the sources and a compiler, and `compiler` turns source into assembly.
Running: `assembly` reads that text; `waves` and `memory` hold the machine's state; `opcodes` is the table of what each
instruction does, written with `forms`, `transfers` and `arithmetic`; and `interpreter` is the loop.
Launching: `aiter_norm`, `vllm_norm` and `triton_norm` each pick a kernel and pass its arguments, as its owner does.
"""
