"""GpuAcc: schedules the primitives for an OpenCL device, and prints them as OpenCL C."""
