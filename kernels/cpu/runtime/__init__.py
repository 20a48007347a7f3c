"""The program image, its loader, and the native code that runs it on the pool's threads."""
