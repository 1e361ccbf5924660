"""Where and how work runs: devices, hosts, memory, threads, progress bars and checkpoints."""
