"""CpuAcc: schedules for the primitives, generated as machine code for one processor."""
