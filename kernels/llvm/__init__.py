"""Writing LLVM IR, and turning it into machine code in this process."""
