"""What a process needs of the operating system: files, memory, signals, threads, timers and output streams."""
