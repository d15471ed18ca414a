"""What the host knows of its hardware: devices, cores, transfers, threads and the collector."""
